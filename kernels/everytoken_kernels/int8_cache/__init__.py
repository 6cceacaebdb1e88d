"""A KV cache of 8-bit integers, with one scale for each token and head."""
