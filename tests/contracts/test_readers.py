"""What holds for every reader of users' files: damage gives an InputError, and size a limit."""

import contextlib
import gzip
import json
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.paths import INPUTS
from support.readers import READERS

from rocmtune.core.errors import InputError
from rocmtune.core.inputs.landscape import read_landscape
from rocmtune.core.kernels.runtime.winners_file import read_winners

STREAMED = {"trace.json", "kernel_trace.csv", "traffic.jsonl", "traffic.csv"}
ODD_VALUES = [None, True, 0, -1, 1e300, 10**30, 0.5, "", "x", "nan", [], [[]], {}, {"a": 1}]
ODD_WORDS = [
    *(json.dumps(each) for each in ODD_VALUES),
    "",
    "inf",
    "NaN",
    "\u0661",
    "\0",
    '"',
    "\n",
    ",",
]


def places_in(value):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, inner in items:
        yield value, key
        if isinstance(inner, dict | list):
            yield from places_in(inner)


@st.composite
def damaged(draw, name):
    text = (INPUTS / name).read_text()
    if name.endswith(".json") and draw(st.booleans()):
        whole = json.loads(text)
        places = list(places_in(whole))
        parent, key = places[draw(st.integers(0, len(places) - 1))]
        parent[key] = draw(st.sampled_from(ODD_VALUES))
        if draw(st.booleans()):
            del parent[key]
        return json.dumps(whole).encode()
    words = re.split(r'("[^"\n]*"|[\w.]+)', text)
    for _ in range(draw(st.integers(1, 2))):
        words[draw(st.integers(0, len(words) - 1))] = draw(st.sampled_from(ODD_WORDS))
    data = "".join(words).encode(draw(st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16"])))
    return data[: draw(st.none() | st.integers(0, len(data)))]


@pytest.mark.parametrize("name", READERS)
def test_the_sample_is_read(name):
    assert READERS[name](INPUTS / name)


@pytest.mark.parametrize("name", READERS)
@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused_and_never_changed(name, data):
    content = data.draw(damaged(name))
    Path(name).write_bytes(content)
    with contextlib.suppress(InputError):
        READERS[name](Path(name))
    assert Path(name).read_bytes() == content


@pytest.mark.parametrize("name", sorted(READERS.keys() - STREAMED))
def test_a_huge_file_is_refused_without_being_read_whole(name):
    with Path(name).open("wb") as file:
        file.write((INPUTS / name).read_bytes())
        file.truncate(1 << 40)
    with pytest.raises(InputError, match=r"larger than the limit of \d+ MiB"):
        READERS[name](Path(name))
    Path(name).unlink()


def test_the_limit_is_on_what_a_gzipped_file_holds():
    Path("landscape.csv.gz").write_bytes(gzip.compress(bytes(1 << 20)) * 300)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        read_landscape(Path("landscape.csv.gz"))


@pytest.mark.parametrize(
    "resaved",
    [
        lambda header, rows: f"sep=,\nOur winners\n\n{header}\n{rows}",
        lambda header, rows: f"{header.upper().replace(',', ' , ')}\n{rows}",
    ],
    ids=["title", "header"],
)
def test_winners_read_the_same_after_a_spreadsheet(resaved):
    original = INPUTS / "best.csv"
    Path("best.csv").write_text(resaved(*original.read_text().split("\n", 1)))
    [found], [expected] = read_winners(Path("best.csv")), read_winners(original)
    assert found.winner == expected.winner
