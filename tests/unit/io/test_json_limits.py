"""JSON past a limit is refused early, and JSON within the limits is read unchanged."""

import gzip
import io
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.readers import READERS

from rocmtune.core.errors import InputError
from rocmtune.core.io import json_limits
from rocmtune.core.io.json_limits import LimitError
from rocmtune.core.io.json_text import parse_json
from rocmtune.core.profiles.streams import JsonStream

LONGEST = json_limits.LONGEST_VALUE_BYTES
PAST_A_LIMIT = {
    "nested deeper than the limit of 64": "[" * 50_000 + "]" * 50_000,
    "a value is longer than the limit of 8 MiB": f'"{"a" * (LONGEST + 1)}"',
    "a key is longer than the limit": f'{{"{"k" * 4097}" : 1}}',
    "a number is longer than the limit": "1" * 257,
}
JSON_READERS = ["trace.json", "config.json", "cache.json", "prompts.jsonl", "bench.json"]


class Counted(io.BytesIO):
    """Gives at most `most` bytes at a time, so that a piece can end anywhere."""

    def __init__(self, data, most=1 << 30):
        super().__init__(data)
        self.most, self.reads = most, 0

    def read(self, size):
        self.reads += 1
        return super().read(min(size, self.most))


@pytest.mark.parametrize("name", [*JSON_READERS, "bundle.json"])
@pytest.mark.parametrize("message", PAST_A_LIMIT)
def test_every_reader_names_the_limit(name, message):
    key = "traceEvents" if name == "trace.json" else "a"
    Path(name).write_text(f'{{"{key}": [{PAST_A_LIMIT[message]}]}}')
    with pytest.raises(InputError, match=f"^{name}.*{message}"):
        READERS[name](Path(name))


def test_json_at_the_limits_is_read():
    value = {"k" * 4096: ["[{" * 100 + '\\"' + "1" * 300, int("1" * 256), "a" * LONGEST]}
    for _ in range(62):
        value = [value]
    assert parse_json(json.dumps(value), "a") == value
    with pytest.raises(InputError, match="line 2: it is nested deeper"):
        parse_json("\n" + json.dumps([value]), "a")


@pytest.mark.parametrize("start", [b'"', b"[0", b'{"a": [0'], ids=["string", "array", "object"])
def test_a_trace_is_refused_before_the_rest_of_a_long_value_is_read(start):
    file = Counted(b'{"events": [' + start + b",0" * (2 * LONGEST))
    with pytest.raises(LimitError, match="limit of 8 MiB"):
        list(JsonStream(file, 3).items("events.item"))
    assert file.tell() < 1.1 * LONGEST and file.reads < 10


def test_a_long_line_of_a_gzipped_table_is_refused():
    Path("t.csv.gz").write_bytes(gzip.compress(b"Name,Calls,TotalDurationNs\n" + b"a" * LONGEST))
    with pytest.raises(InputError, match="a line is longer than the limit"):
        READERS["kernel_trace.csv"](Path("t.csv.gz"))


TEXTS = st.text('[]{},:"\\ é拦1')
VALUES = st.recursive(
    TEXTS | st.integers(-999, 999) | st.none(),
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=10,
)


@settings(deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(VALUES), st.integers(1, 40), st.sampled_from([None, 1]))
def test_a_stream_gives_the_same_items_wherever_its_pieces_end(items, piece_bytes, indent):
    text = json.dumps({"a": "],", "events": items, "z": [1]}, ensure_ascii=False, indent=indent)
    assert list(JsonStream(Counted(text.encode(), piece_bytes), 3).items("events.item")) == items
