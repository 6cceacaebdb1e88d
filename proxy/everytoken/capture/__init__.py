"""Keeps what a replay needs of each request. `everytoken.traces` has the format and reader."""
