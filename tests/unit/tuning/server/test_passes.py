"""A load in which the server stood still is measured again, and so is a short one."""

from array import array

import pytest
from support.servers import measured_by, server_session
from support.sessions import CPU
from support.simulated_server import NODE

from rocmtune.core.serving.load import metrics
from rocmtune.core.serving.load.replies import Reply
from rocmtune.core.session.records import Launch, LoadResult
from rocmtune.core.tuning.server.passes import Passes


def result_of(steps):
    with pytest.raises(StopIteration) as end:
        while True:
            next(steps)
    return end.value.value


def reply(sent_at, first_at, *gaps_s):
    found = Reply(wanted_tokens=1 + len(gaps_s), sent_at=sent_at)
    found.first_at, found.last_at = first_at, first_at + sum(gaps_s)
    found.gaps_s, found.input_tokens, found.output_tokens = array("d", gaps_s), 8, 1 + len(gaps_s)
    return found


@pytest.mark.parametrize(
    ("replies", "stall_s"),
    [
        ([reply(0, 0.1, 0.1, 2.0), reply(0, 0.1, 0.1, 2.0, 0.1)], 2.0),
        ([reply(0, 3.0, 0.1), reply(0, 0.5, *[0.5] * 6)], 0.5),
        ([reply(0, 0.1, 0.1), reply(60, 60.3, 0.1)], 0.3),
    ],
    ids=["all streams wait", "one queues while another streams", "nothing is asked meanwhile"],
)
def test_a_stall_is_a_time_in_which_requests_wait_and_none_gets_a_token(replies, stall_s):
    assert metrics.summarise(replies, 1, {})["longest_stall_ms"] == pytest.approx(1000 * stall_s)


@pytest.mark.parametrize(
    ("environment", "usual_ms", "duration_s", "stalls_ms", "attempts"),
    [
        (NODE, 70, 4, [1600, 70], 2),
        (NODE, 70, 4, [1600, 1200, 70], 3),
        (NODE, 70, 4, [900] * 3, 3),
        (NODE, 600, 4, [900], 1),
        (NODE, None, 4, [900, 900], 2),
        (NODE, 70, 600, [1600], 1),
        (CPU, 70, 4, [1600], 1),
    ],
)
def test_a_stall_is_retaken_unless_it_is_usual_or_of_no_account(
    tmp_path, environment, usual_ms, duration_s, stalls_ms, attempts
):
    writer = server_session(tmp_path / "s", {"server": {"command": "vllm serve m"}}, environment)
    if usual_ms:
        results = [LoadResult(16, {"longest_stall_ms": usual_ms})]
        writer.save(Launch(trial_id=1, stage="coarse", results=results))
    left, warnings = list(stalls_ms), []
    server = measured_by(
        lambda _: {"longest_stall_ms": left.pop(0), "duration_s": duration_s, "tok_s_per_gpu": 1}
    )
    _, result = result_of(Passes(writer.session, server, warnings.append)._take_one(16, None, None))
    assert (len(warnings) + 1, result.disturbance) == (attempts, None)
    assert result.metrics["longest_stall_ms"] == stalls_ms[-1]


@pytest.mark.parametrize(
    ("environment", "duration_s", "disturbed_pass", "expected"),
    [
        (NODE, 3, None, {"tok_s_per_gpu": 200, "passes": 3}),
        (NODE, 0.1, None, {"tok_s_per_gpu": 250, "passes": 4}),
        (NODE, 8, None, {"tok_s_per_gpu": 100, "passes": 1}),
        (NODE, 3, 3, {"tok_s_per_gpu": 150, "passes": 2}),
        (CPU, 3, None, {"tok_s_per_gpu": 100}),
    ],
)
def test_a_short_load_on_gpus_gives_the_means_of_its_undisturbed_passes(
    tmp_path, environment, duration_s, disturbed_pass, expected
):
    tables = {"server": {"command": "vllm serve m"}}
    session, numbers = server_session(tmp_path / "s", tables, environment, retakes=0).session, []

    def figures(load):
        numbers.append(number := len(numbers) + 1)
        return {"duration_s": duration_s, "tok_s_per_gpu": 100 * number, "outside_graphs_share": 1}

    server = measured_by(figures)
    server.sensors.disturbance = lambda _: "heat" if numbers[-1] == disturbed_pass else None
    server.sensors.busy_share = lambda windows: len(windows) / 10
    _, result = result_of(Passes(session, server, print).measure(16))
    assert result.disturbance is None
    if environment is NODE:
        expected = expected | {"outside_graphs_share": 1, "gpu_busy_share": expected["passes"] / 10}
    assert result.metrics == pytest.approx({"duration_s": duration_s, **expected})
