"""One launch that refreshes the inputs of a captured graph."""
