"""Scores a running server on the accuracy gate, for a search and for a verification."""

import json
import time
from dataclasses import replace
from typing import cast

from rocmtune.core import secrets
from rocmtune.core.errors import InputError
from rocmtune.core.io.display import duration_text
from rocmtune.core.serving.accuracy import gate_table, noninferiority
from rocmtune.core.serving.accuracy.jobs import MOST_SHARE_UNANSWERED, ScoreJob
from rocmtune.core.serving.load.jobs import Endpoint
from rocmtune.core.session import points
from rocmtune.core.session.accuracy import Gate, Score
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.server.lifecycle import LaunchError, Server, Steps

_USUAL_MAX_TOKENS = 2048
_FEWEST_STREAMS, _MOST_STREAMS = 4, 256
# With these fields a load makes its replies random or of one length, which would spoil answers.
_OF_A_LOAD_ONLY = (
    *("ignore_eos", "min_tokens", "max_completion_tokens", "n_predict", "skip_special_tokens"),
    *("stream_options", "temperature", "n", "stop", "logprobs"),
)


def score(writer: Writer, server: Server, baseline: Score | None) -> Steps[Score]:
    """Returns a server's score. Without a `baseline` to compare it with, it is the baseline's.

    A candidate that cannot be scored raises LaunchError. A baseline that cannot, or whose score
    could judge nothing, raises InputError, which stops the session before it spends its time.
    """
    session = writer.session
    run, started_at = points.run_of(session), time.monotonic()
    gate = run.accuracy
    assert gate is not None
    _check_it_is_unchanged(gate, baseline)
    job = _job(run, gate, server.endpoint, baseline, session.settings.request_timeout_s)
    found = cast(Score | str, (yield from server.ask(job, None, "when it was scored")))
    _check_it_is_unchanged(gate, baseline)
    if isinstance(found, str):
        if baseline is None:
            raise InputError(
                f"the accuracy gate cannot score the baseline: {secrets.scrubbed(found)}"
            )
        raise LaunchError(
            f"the accuracy gate cannot score it: {secrets.scrubbed(found)}", "replies"
        )
    alpha = noninferiority.alpha_for(session.settings.confidence, 0)
    duration_s = time.monotonic() - started_at
    if baseline is None:
        if reason := noninferiority.why_useless(found, gate, alpha):
            raise InputError(f"the accuracy gate could pass no change: {secrets.scrubbed(reason)}")
        figure = noninferiority.estimate(found, alpha).text
        writer.log(f"the baseline scores {figure} on the gate, in {duration_text(duration_s)}")
        if found.runs:
            writer.log(
                "the gate's command does not say how many questions it asks, so its intervals "
                "cover only its own variation; print a count, such as 412/500",
                "warning",
            )
    elif not _is_like(found, baseline):
        raise LaunchError(
            "the accuracy gate's command scored other questions than the baseline's, or printed "
            "its score in another form",
            "replies",
        )
    # The remark quotes a reply, which the store has no need of.
    return replace(found, gate_digest=gate.digest, duration_s=duration_s, remark=None)


def _check_it_is_unchanged(gate: Gate, baseline: Score | None) -> None:
    now = gate_table.as_it_is_now(gate)
    if now.digest != gate.digest or (baseline and not baseline.is_of(now)):
        raise InputError(
            "a file of the accuracy gate has changed while the session ran; the same command "
            "carries on, and scores both sides on the new gate"
        )


def _job(
    run: ServerRun, gate: Gate, endpoint: Endpoint, baseline: Score | None, silence_s: float
) -> ScoreJob:
    # The baseline's context sets the length for both sides, and leaves half to the question.
    room = run.capacities.get("context", 2 * _USUAL_MAX_TOKENS) // 2
    # A batch's size chooses its kernels, so the questions come as densely as the load does.
    streams = min(max(_FEWEST_STREAMS, run.traffic.most_streams), _MOST_STREAMS)
    request = {name: v for name, v in endpoint.request.items() if name not in _OF_A_LOAD_ONLY}
    return ScoreJob(
        gate=gate,
        url=endpoint.url,
        model=endpoint.model,
        command=tuple(map(secrets.revealed, gate.command)),
        request=request | json.loads(secrets.revealed(json.dumps(gate.request))),
        is_chat=baseline.is_chat if baseline else gate.chat,
        max_tokens=gate.max_tokens or min(_USUAL_MAX_TOKENS, room),
        streams=gate.concurrency or streams,
        silence_s=silence_s,
    )


def _is_like(ours: Score, baseline: Score) -> bool:
    if not baseline.outcomes:
        # A score without a count or a standard error has runs, so every score has an interval.
        return (len(ours.outcomes) or ours.count) == baseline.count
    missing = baseline.outcomes.keys() - ours.outcomes.keys()
    return len(missing) <= 2 * MOST_SHARE_UNANSWERED * len(baseline.outcomes)
