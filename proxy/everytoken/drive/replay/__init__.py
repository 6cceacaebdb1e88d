"""Sends a recording to an engine, and writes what happens as traces."""

from everytoken.drive.replay.recording import check_recording

__all__ = ["check_recording"]
