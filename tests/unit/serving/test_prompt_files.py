"""A file of prompts gives the prompts that it holds, or is refused with the cause."""

import gzip
import json
import re
from pathlib import Path

import pytest

from rocmtune.core.errors import InputError
from rocmtune.core.serving.traffic.prompt_files import read_prompts

ASK, ANSWER = {"role": "user", "content": "one"}, {"role": "assistant", "content": "no"}


def read(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(Path(name))


def chat(*turns):
    return {"conversations": [{"from": role, "value": text} for role, text in turns]}


@pytest.mark.parametrize(
    ("entry", "prompt"),
    [
        ({"messages": [ASK | {"content": [{"type": "text", "text": "one"}]}, ANSWER]}, "one"),
        ([{"role": "system", "content": "be brief"}, ASK, ANSWER, ASK], "be brief\none"),
        (chat(("user", "one"), ("chatgpt", "no"), ("user", "more")), "one"),
        (chat(("human", "one"), ("function_call", "no")), "one"),
        (chat(("system", "be brief"), ("gpt", "no"), ("human", "more")), None),
        (chat(), None),
        ({"prompt": [ASK], "text": "no"}, "one"),
        ({"conversation": [ASK, ANSWER], "text": "no"}, "one"),
        ({"custom_id": "a", "body": {"messages": [ASK]}}, "one"),
        ({"turns": ["one", "more"]}, "one"),
        ({"instruction": "Sum up", "input": "one", "output": "no", "text": "no"}, "Sum up\none"),
        ({"instruction": "one", "input": ""}, "one"),
        (
            {"question": "why?", "context": "one", "system_prompt": "be brief"},
            "be brief\none\nwhy?",
        ),
    ],
)
@pytest.mark.parametrize("name", ["p.jsonl", "p.json", "p.txt"])
def test_a_record_gives_what_is_asked_and_never_the_answer(name, entry, prompt):
    entries = [entry, {"prompt": "last"}]
    text = (
        json.dumps(entries, indent=1) if name == "p.json" else "\n".join(map(json.dumps, entries))
    )
    assert read(name, text) == [*filter(None, [prompt]), "last"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "[a] é,\n拦刊".encode("utf-16")),
        ("p.txt", "[a] é,\r拦刊\r"),
        ("p.csv", 'id,Prompt\r\n1,"[a] é,"\r\n,\r\n2,拦刊\r\n'),
        ("p.csv", "Our prompts\nprompt;kind\n[a] é,;x\n拦刊;y\n"),
        ("p.csv", '```csv\nprompt\n"[a] é,"\n拦刊\n```\n'),
        ("p.tsv", "text\n[a] é,\n拦刊"),
        ("p.json", '{"prompts":\n["[a] é,", "拦刊"]}'),
        ("p.jsonl.gz", gzip.compress('"[a] é,"\n"拦刊"'.encode(), mtime=0)),
    ],
)
def test_prompts_read_the_same_however_they_were_saved(name, content):
    assert read(name, content) == ["[a] é,", "拦刊"]


def test_a_cell_can_have_lines_and_a_file_can_be_one_chat():
    assert read("p.csv", 'prompt,kind\n"a poem\nof rain",a\n') == ["a poem\nof rain"]
    assert read("p.json", json.dumps([ASK, ANSWER])) == ["one"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "one\n写一首诗\n".encode("gbk"), "line 2: not valid UTF-8"),
        ("p.txt", "写\n一\n诗".encode()[:-1], "line 3: not valid UTF-8"),
        ("p.txt", "Größe".encode("cp1252"), "save the file as UTF-8"),
        ("p.txt", "one".encode("utf-16-le"), "not a text file"),
        ("p.csv", "Write a poem,a\n", "needs a header"),
        ("p.csv", "prompt\none, two\n", "line 2: 2 values under a header of 1"),
        ("p.csv", 'prompt\n"one\ntwo\n', "line 3: unexpected end of data"),
        ("p.jsonl", '{"input_length": 9}', "lengths and no text"),
        ("p.jsonl", '"one"\n{"prompt": [1, 2]}', "line 2: it holds numbers"),
        ("p.jsonl", json.dumps({"messages": [ASK | {"content": [{"type": "image"}]}]}), "'image'"),
        ("p.jsonl", json.dumps(chat(("Alice", "one"))), "a turn is from 'alice'"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(name, content, message):
    with pytest.raises(InputError, match=f"^{name}.*{re.escape(message)}"):
        read(name, content)
