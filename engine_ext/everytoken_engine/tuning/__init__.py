"""Runs trials on this card, and keeps the outcome so that later starts give the same text."""
