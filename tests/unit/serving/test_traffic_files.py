"""A traffic file gives the requests that it holds, or is refused with the cause."""

import gzip
import json
from pathlib import Path

import pytest
from support.paths import INPUTS
from support.traffic import chat, trace, traffic_of, written

from rocmtune.core.errors import InputError
from rocmtune.core.serving import template
from rocmtune.core.serving.run_config import describe
from rocmtune.core.serving.traffic import recording
from rocmtune.core.serving.traffic.prompts import Wording
from rocmtune.core.session import places
from rocmtune.core.session.traffic import Traffic

AS_IT_IS = Wording(keeps_real_text=True)


def read(name, **options):
    return recording.read(Path(name), 99, **options)


def table(found):
    return [(turn.prompt.tokens, turn.output_tokens, turn.due_s) for turn in found.turns]


def test_mooncakes_times_are_milliseconds_and_its_blocks_are_shared():
    found = read(
        written(
            [
                {
                    "timestamp": 1000,
                    "input_length": 1030,
                    "output_length": 5,
                    "hash_ids": [0, 1, 2],
                },
                {
                    "timestamp": 3500,
                    "input_length": 1100,
                    "output_length": 7,
                    "hash_ids": [0, 1, 3],
                },
            ]
        )
    )
    assert table(found) == [(1030, 5, 0), (1100, 7, 2.5)]
    assert found.lengths[:, 2].tolist() == [0, 1024]


def test_azures_table_has_times_of_day_and_no_prefixes():
    found = read(INPUTS / "traffic.csv")
    assert table(found) == [(374, 44, 0), (1396, 109, 4.25), (879, 55, 4.875)]
    assert not found.lengths[:, 2].any()


def test_an_agents_blocks_are_shared_within_its_session_alone():
    requests = [
        {"t": 0, "in": 128, "out": 9, "hash_ids": [1, 2]},
        {"t": 4, "in": 192, "out": 7, "hash_ids": [1, 2, 3]},
    ]
    found = read(written([{"block_size": 64, "requests": requests}] * 2))
    assert [len(each.turns) for each in found.conversations] == [2, 2]
    assert found.lengths[:, 2].tolist() == [0, 128, 0, 128]


def test_a_transcript_has_a_turn_for_each_answer_with_that_answers_length():
    said = [("gpt", "Hello."), ("human", "one"), ("gpt", "x" * 40), ("human", "two")]
    Path("s.json").write_text(
        json.dumps([{"conversations": [{"from": who, "value": text} for who, text in said]}])
    )
    first, second = read("s.json").turns
    assert (first.output_tokens, second.output_tokens) == (10, 99)
    assert second.prompt.fields(AS_IT_IS, {first.prompt.reply_index: "Mine."})["messages"] == [
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": "Mine."},
        {"role": "user", "content": "two"},
    ]


def test_a_logged_request_keeps_its_tools_and_parts_and_the_length_of_its_reply():
    line = (INPUTS / "traffic.jsonl").read_text().splitlines()[0]
    [turn] = read(written([json.loads(line)])).turns
    asked, fields = json.loads(line)["request"], turn.prompt.fields(AS_IT_IS, {})
    assert (fields["messages"], fields["tools"]) == (asked["messages"], asked["tools"])
    assert turn.output_tokens == 12 and "model" not in fields


@pytest.mark.parametrize(
    "response",
    [
        "x" * 40,
        {"id": "chatcmpl-1", "choices": [{"message": {"role": "assistant", "content": "x" * 40}}]},
        {"body": {"choices": [{"message": {"reasoning": "x" * 30, "content": "x" * 10}}]}},
    ],
)
def test_a_recorded_answer_tells_more_of_a_replys_length_than_its_limit(response):
    request = {"messages": [{"role": "user", "content": "one"}], "max_tokens": 4096}
    [turn] = read(written([{"request": request, "response": response}])).turns
    assert turn.output_tokens == 10


def test_a_log_of_several_routes_gives_those_that_write_text():
    said = [{"role": role, "content": "x"} for role in ("user", "assistant", "user")]
    body = {"instructions": "Be brief.", "input": said, "max_output_tokens": 5}
    embedding = {"url": "/v1/embeddings", "body": {"input": "x"}}
    found = read(written([embedding, {"url": "/v1/responses", "body": body}]))
    [turn] = found.turns
    system = {"role": "system", "content": "Be brief."}
    assert (turn.prompt.fields(AS_IT_IS, {})["messages"], turn.output_tokens) == (
        [system, *said],
        5,
    )
    assert "1 request" in found.notes[0] and "/v1/embeddings" in found.notes[0]


def test_sharegpts_call_stays_and_its_result_answers_it():
    call = '{"name": "weather", "arguments": {"city": "Oslo"}}'
    said = [("human", "Cold?"), ("function_call", call), ("observation", "2 C"), ("gpt", "Yes.")]
    record = {"conversations": [{"from": who, "value": text} for who, text in said]}
    first, second = read(written([record])).turns
    _, called, result = second.prompt.fields(AS_IT_IS, {first.prompt.reply_index: "x"})["messages"]
    [asked] = called["tool_calls"]
    assert asked["function"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}
    assert result == {"role": "tool", "content": "2 C", "tool_call_id": asked["id"]}


def test_requests_beyond_the_commands_context_are_told_of_before_any_launch():
    def notes(context):
        command = {"command": f"vllm serve ./m --max-model-len {context}"}
        load = {"traffic": str(INPUTS / "traffic.csv")}
        return " ".join(describe(None, {"server": command, "load": load}).notes)

    assert "1 of the traffic's 3 requests (33%) are longer" in notes(1000)
    with pytest.raises(InputError, match="each of the traffic's 3 requests is longer"):
        notes(100)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: json.dumps([*map(json.loads, text.splitlines())], indent=2).encode(),
    ],
    ids=["windows", "utf-16", "gzip", "array"],
)
def test_how_a_file_was_saved_changes_nothing(resave):
    Path("again.jsonl").write_bytes(resave((INPUTS / "traffic.jsonl").read_text()))
    assert read("again.jsonl").digest == read(INPUTS / "traffic.jsonl").digest


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ([], "holds no requests"),
        ([{"input_length": -4, "output_length": 1}], "line 1: input_length"),
        ([{"input_tokens": 4, "reply_size": 1}], "of its reply is missing"),
        ([chat(0), {"messages": [{"role": "narrator", "content": "x"}]}], "line 2: .*'narrator'"),
        ([{"timestamp": "noon", "prompt": "x"}], "line 1: timestamp should be"),
        ([{"timestamp": 1, "prompt": "x"}, {"prompt": "y"}], "request 2 has no time"),
    ],
)
def test_a_bad_record_is_refused_with_its_place(records, cause):
    with pytest.raises(InputError, match=cause):
        read(written(records))


def test_only_what_is_needed_of_a_file_is_read(monkeypatch):
    with Path(written(trace(20_000))).open("a") as file:
        file.write("not JSON")
    assert len(read("traffic.jsonl", first=3).turns) == 3
    monkeypatch.setattr(recording, "MOST_REQUESTS", 50)
    assert "its first 50 requests" in read("traffic.jsonl").notes[0]


def test_speeds_are_multiples_of_the_files_own_rate():
    traffic = traffic_of(traffic=written(trace()), speed=[1, 2.5])
    assert traffic.is_open_loop and traffic.loads == pytest.approx((4, 10), rel=0.01)
    assert not traffic_of(traffic="traffic.jsonl", concurrency=4).is_open_loop


@pytest.mark.parametrize(
    ("load", "limits", "finds"),
    [
        ({}, {}, False),
        ({}, {"ttft_mean_ms": 500}, True),
        ({"concurrency": [4, 16, 64]}, {"ttft_mean_ms": 500}, False),
        ({"traffic": "traffic.jsonl"}, {}, True),
        ({"traffic": "traffic.jsonl", "speed": 1}, {}, False),
    ],
)
def test_loads_are_searched_for_only_if_none_is_listed(load, limits, finds):
    written(trace(20))
    assert traffic_of(limits, **load).finds_its_load == finds


@pytest.mark.parametrize(
    ("load", "cause"),
    [
        ({"traffic": "chats.jsonl", "turns": 2}, "give turns or traffic, not both"),
        ({"traffic": "chats.jsonl", "speed": 2}, "speed needs a traffic file with arrival times"),
        ({"rate": 1, "speed": 2}, "give rate or speed"),
        ({"prefixes": 3}, "prefix_tokens"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(load, cause):
    written([chat(0)], "chats.jsonl")
    with pytest.raises(InputError, match=cause):
        traffic_of(**load)


@pytest.mark.parametrize(
    "tables",
    [
        {"load": {"prefix_tokens": 64, "turns": 3, "think_time_s": 0.5}},
        {"load": {}, "limits": {"tpot_mean_ms": 30}},
        {"load": {"traffic": "traffic.jsonl"}},
        {"load": {"traffic": "traffic.jsonl", "speed": [0.5, 3]}},
        {"load": {"traffic": "traffic.jsonl", "rate": [7.1]}},
        {"load": {"traffic": "traffic.jsonl", "concurrency": [2]}},
    ],
)
def test_a_new_run_file_holds_the_load_that_it_was_given(tables):
    written(trace(20))
    tables = {"server": {"command": "any {port}"}, **tables}
    template.write(Path("run.toml"), tables)
    tables["load"] |= {"length_spread": 0.2}
    assert describe(Path("run.toml"), {}).run.traffic == describe(None, tables).run.traffic


def test_a_traffic_file_on_the_command_line_replaces_a_run_files_lengths():
    template.write(Path("run.toml"), {"server": {"command": "any {port}"}, "load": {"turns": 2}})
    traffic = describe(Path("run.toml"), {"load": {"traffic": written(trace(20))}}).run.traffic
    assert (traffic.file.requests, traffic.turns, traffic.loads) == (20, 1, (4, 16, 64))


def test_the_first_releases_loads_keep_their_identity_and_so_their_folder():
    released = {
        **{"input_tokens": 1024, "output_tokens": 256, "length_spread": 0.0},
        **{"prompts_digest": None, "is_open_loop": False, "loads": (4.0, 16.0, 64.0)},
        **{"requests_per_stream": 5, "duration_s": 60.0, "request": {}},
    }
    now = traffic_of({"ttft_mean_ms": 500}).identity()
    assert places.digest(repr(now).encode()) == places.digest(repr(released).encode())
    assert not Traffic.model_validate(released).finds_its_load
