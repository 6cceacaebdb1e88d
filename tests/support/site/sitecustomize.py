"""In each Python that a test starts, a warning from our own code is an error, as in pytest."""

import warnings

for category in (DeprecationWarning, FutureWarning, RuntimeWarning, UserWarning):
    warnings.filterwarnings("error", category=category, module="everytoken")
