"""The CPU engine on vLLM 0.21. Its attention backend is that of 0.18.1."""
