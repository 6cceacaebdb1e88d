"""The CPU engine on vLLM 0.35."""
