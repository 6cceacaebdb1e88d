"""Shows reports and verdicts in a terminal, or as one HTML file."""
