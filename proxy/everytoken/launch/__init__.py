"""Starts and supervises `vllm serve`."""
