"""Reads traces and `vllm bench serve` results into one shape."""
