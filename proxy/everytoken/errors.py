"""The error that the command line shows without a traceback."""


class UserError(Exception):
    """The command could not run (exit code 2). The message names the cause, and the fix if any."""
