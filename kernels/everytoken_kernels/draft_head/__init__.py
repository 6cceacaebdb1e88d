"""The likeliest next token, found from half of the head's bytes."""
