"""Coverage-guided fuzzing of the parsers in `wire/`, against Python's own `json`."""
