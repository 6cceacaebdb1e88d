"""From a request's timeline to its record, with every formula in one place. No I/O."""
