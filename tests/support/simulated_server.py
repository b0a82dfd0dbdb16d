"""Runs the planner, the search and the verdicts over a formula, to test them in their thousands."""

import math
import random
from dataclasses import replace

from support.gates import score_on
from support.servers import launch_of, model_folder, server_session
from support.sessions import amd_environment

from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session.records import Answer, Device
from rocmtune.core.tuning.server import (
    answer_checks,
    gate_checks,
    planner,
    preparation,
    server_verdict,
    study,
)
from rocmtune.core.tuning.server.recorder import LaunchRecorder
from rocmtune.core.tuning.server.sequential import SequentialTest

LAUNCH_S = 300.0
NODE = replace(amd_environment(), devices=tuple(map(Device, range(8))), memory_bytes=192 << 30)


def speed_of(by_role):
    """Per GPU. AITER, the token budget and TP matter; the rest do not."""
    budget = by_role["max_batched_tokens"]
    speed = 1.25 if by_role["aiter"] == 1 else 1.0
    speed *= {"ROCM_AITER_FA": 1.05, "TRITON_ATTN": 0.9}.get(by_role["attention"], 1)
    speed *= 1 - 0.02 * (math.log2(16384 if budget == "default" else budget) - 12) ** 2
    return speed * {1: 0.7, 2: 1.2, 4: 1.1, 8: 1.0}[by_role["tp"]]


def simulate(folder, speed=speed_of, noise=0.01, tables=None, faults=None, **settings):
    given = {"server": {"command": f"vllm serve {model_folder()} -tp 8"}, **(tables or {})}
    writer = server_session(folder, given, NODE, **settings)
    carry_on(writer, speed, noise, **faults or {})
    return writer


def carry_on(
    writer,
    speed=speed_of,
    noise=0.01,
    lies=lambda by_role: False,
    fails=lambda step: None,
    forgets=lambda by_role: 0,
):
    """`fails` gives the cause of a launch's failure, and `forgets` the questions that it loses."""
    session, recorder = writer.session, LaunchRecorder(writer)
    target, luck = session.server_target, random.Random(f"luck {session.settings.seed}")
    command, can_propose = ServerCommand(target.server), True
    while not target.failure:
        target.state, step = planner.Planner(session, target).plan(can_propose=can_propose)
        if step is None:
            writer.save(target, session.run)
            return
        if isinstance(step, planner.ProposeStep):
            preparation.fit_to_the_baseline(writer, target, None)
            trial = study.propose(session, target, 8)
            can_propose = trial is not None
            writer.save(*filter(None, [trial]))
        elif isinstance(step, planner.JudgeStep):
            recorder.judge(step)
        elif isinstance(step, planner.TrimStep):
            recorder.trim(target, step)
        elif isinstance(step, planner.EndSearchStep):
            recorder.end_search(target, step)
        else:
            by_role = command.by_role(step.trial.params)
            factor = speed(by_role) * luck.lognormvariate(0, noise)
            by_load = {load: figures(load, factor) for load in step.loads}
            launch = launch_of(step.trial.id, by_load, step.stage)
            launch.gpus = command.gpus_needed(step.trial.params)
            if answer_checks.is_to_be_asked(session, step.trial, launch):
                text = "nonsense" if lies(by_role) else "sense"
                launch.answers = {4: [Answer(prompt, [text]) for prompt in range(24)]}
            if gate_checks.is_to_be_scored(session, step.trial, launch):
                launch.score = score_on(target.server.accuracy, forgets(by_role))
            if cause := fails(step):
                launch.state, launch.cause, launch.failure = "failed", cause, f"it failed: {cause}"
            launch.repeat, launch.rival_id = step.repeat, step.rival and step.rival.id
            launch.wall_s = LAUNCH_S
            session.run.elapsed_s += LAUNCH_S
            recorder.finish(target, launch, [])


def figures(load, factor):
    tpot_ms = (10 + load / 4) / factor
    return {
        "tok_s_per_gpu": load * 1000 / tpot_ms / 8,
        "output_tok_s": load * 1000 / tpot_ms,
        "tok_s_per_user": 1000 / tpot_ms,
        "tpot_mean_ms": tpot_ms,
        "ttft_mean_ms": 20 * tpot_ms,
    }


def judged(run, ours, theirs):
    """Judges the launches at the last look of a test."""
    return server_verdict.judge(
        run,
        [launch_of(2, each) for each in ours],
        [launch_of(1, each) for each in theirs],
        SequentialTest(0.05, len(ours), 0.01),
    )
