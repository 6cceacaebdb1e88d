"""Gated DeltaNet: a short convolution, then a gated delta-rule recurrence."""
