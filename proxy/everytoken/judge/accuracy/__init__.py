"""Reads the results of `everytoken accuracy`, and judges one against another."""
