"""The kernels' benchmarks: `operations`, `server` and `precision`, each run with `python -m`."""
