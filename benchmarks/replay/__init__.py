"""What capture costs, and how true a replay is. docs/replay.md has the figures."""
