"""Turns recorded runs into figures and verdicts.

`runs.load.load_run` reads a run, `report.build_report` sums one up, and `compare.compare` judges
one against another under a gate from `gate.load_gate`. `render` shows the results.
"""
