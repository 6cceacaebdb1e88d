"""Proves the whole model at each start, as it will be served.

`steps` drives the engine's own scheduler through every kind of step. In each worker a `witness`
notes the logits, and then has stock read the same tokens. `verdict` compares the two.
"""
