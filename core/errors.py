"""Defines the errors whose messages are complete enough to show without a traceback."""


class RocmtuneError(Exception):
    """An expected failure. A command prints its message and exits with its `exit_code`."""

    exit_code = 1


class InputError(RocmtuneError):
    """The user's file, option or command is at fault."""

    exit_code = 2


def error_for(text: str, exit_code: int) -> RocmtuneError:
    """Rebuilds an error that another process has reported by its message and exit code."""
    return InputError(text) if exit_code == InputError.exit_code else RocmtuneError(text)
