"""Checks `everytoken explain` by intervention on real vLLM, and measures what recording costs."""
