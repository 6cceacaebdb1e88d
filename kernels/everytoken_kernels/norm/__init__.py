"""Norms and gates, for the batches in which no neighbour absorbs them."""
