"""From the attention projection to the cache: Q and K norms, rotary, and the cache write."""
