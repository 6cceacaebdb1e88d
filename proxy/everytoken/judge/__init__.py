"""Files in, figures out. It starts nothing and sends nothing.

`runs.load.load_run` reads a run, and `report.build_report` sums one up. `matching.match` lines two
up, and `compare.compare` judges them under a gate from `gate.load_gate`. `render` shows results.
"""
