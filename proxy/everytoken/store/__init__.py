"""Owns a run's folder, and gives one table of its requests."""
