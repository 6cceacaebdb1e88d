"""Asks an endpoint the accuracy tasks, and scores its answers."""
