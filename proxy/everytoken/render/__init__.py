"""Results in; terminal, JSON and pages out."""
