"""Large matrix products in INT8 or FP8, with both operands quantised inside the call."""
