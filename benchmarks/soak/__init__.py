"""Many requests with seeded faults, each checked against its trace and the metrics."""
