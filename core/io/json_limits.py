"""States the limits on the JSON in users' files, which keep the cost of reading it linear."""

DEEPEST_NESTING = 64
LONGEST_VALUE_BYTES = 8 << 20
LONGEST_RECORD_BYTES = 32 << 20
LONGEST_KEY_BYTES = 4096
LONGEST_NUMBER_DIGITS = 256
VALUE_TOO_LONG = f"a value is longer than the limit of {LONGEST_VALUE_BYTES >> 20} MiB"


class LimitError(Exception):
    """Some JSON is past a limit. `offset` says where, in the bytes that were looked at."""

    def __init__(self, cause: str, offset: int) -> None:
        super().__init__(cause)
        self.offset = offset
