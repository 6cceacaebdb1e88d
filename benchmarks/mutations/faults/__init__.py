"""The mutations. `python -m benchmarks.mutations --help` says how to add a module here."""
