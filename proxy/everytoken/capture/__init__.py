"""Keeps what a replay needs of each request. `store.captures` has the format and reader."""
