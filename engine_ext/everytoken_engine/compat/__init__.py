"""The only code that imports vLLM, with a part for each version."""
