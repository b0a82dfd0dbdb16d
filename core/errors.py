"""Errors whose message is complete enough to show without a traceback."""


class RocmtuneError(Exception):
    exit_code = 1


class InputError(RocmtuneError):
    """The user's file, option or command is at fault."""

    exit_code = 2


def error_for(text: str, exit_code: int) -> RocmtuneError:
    """The error that another process reported."""
    return InputError(text) if exit_code == InputError.exit_code else RocmtuneError(text)
