"""Erases tenants from runs. `erasure.purge` does it, with a module for each kind of file."""
