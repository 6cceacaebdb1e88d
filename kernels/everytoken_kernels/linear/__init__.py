"""Products of up to 64 rows with a weight matrix, and what can be fused into them."""
