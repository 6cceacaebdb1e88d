"""Judges a candidate against a baseline.

`matching.match` lines two runs up, and `compare.compare` judges them under a gate from
`gate.load_gate`.
"""
