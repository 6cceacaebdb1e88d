"""Whether pacing holds a gap, and what it costs. See docs/pacing.md."""
