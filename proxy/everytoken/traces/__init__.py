"""The trace format and its reader."""
