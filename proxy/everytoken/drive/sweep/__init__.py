"""Benchmarks variants of an engine in turn, and ranks them against a baseline."""
