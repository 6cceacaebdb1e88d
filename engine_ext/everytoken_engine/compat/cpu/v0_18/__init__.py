"""The CPU engine on vLLM 0.18.1."""
