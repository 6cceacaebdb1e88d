"""Sums up a run: latency, throughput, goodput and usage."""
