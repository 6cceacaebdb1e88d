"""Products of a few rows with a weight matrix, and what can be fused into them."""
