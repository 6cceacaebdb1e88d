"""Stands in for vLLM under `make check`, so that a launch can be planned without it."""
