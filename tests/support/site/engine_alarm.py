"""A vLLM plugin that stops any real vLLM which a test starts without the mark `engine`."""

import os
from pathlib import Path


def register():
    if alarm := os.environ.get("UNMARKED_TEST_ALARM"):
        Path(alarm).touch()
        raise SystemExit("this test starts vLLM, so it needs @pytest.mark.engine")
