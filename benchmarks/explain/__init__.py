"""Checks `everytoken explain` against what vLLM's scheduler really ran."""
