"""A mixture of experts for 1 to 64 rows: from the norm before it to the residual sum."""
