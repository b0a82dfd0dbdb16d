"""Runs the time plan, the search and the verification of `optimize` on a clock of its own.

The server is a formula of steps, in which a step outside a graph waits for the host.
"""

import json
import math
import random
from dataclasses import replace
from types import SimpleNamespace

from support.servers import launch_of, model_folder, server_session
from support.simulated_server import NODE, figures

from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.load import counters
from rocmtune.core.session.optimization import PHASES, Phase
from rocmtune.core.session.records import Answer, LoadResult
from rocmtune.core.tuning.optimize import changes, search_phases, time_plan
from rocmtune.core.tuning.optimize.checks import is_a_timed_audit
from rocmtune.core.tuning.optimize.verification import Verification
from rocmtune.core.tuning.server import answer_checks, planner, preparation, study
from rocmtune.core.tuning.server.recorder import LaunchRecorder

GRAPH_SIZES = "--compilation-config.cudagraph_capture_sizes"
ONE_GPU = replace(
    NODE, kind="cuda", name="H100", arch="sm_90", devices=NODE.devices[:1], memory_bytes=80 << 30
)
MOE = {
    **{"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 16, "head_dim": 128},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "intermediate_size": 6144},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "vocab_size": 50257,
}
CHAT = {"input_tokens": 1500, "output_tokens": 96, "prefix_tokens": 3000, "concurrency": [16]}
_ANSWERS = {4: [Answer(prompt, ["sense"]) for prompt in range(24)]}
_READING_THE_HELP_S, _CHOOSING_S = 15, 2


def step_metrics(steps, graph_tokens):
    """What the load generator makes of vLLM's histogram of these steps."""
    name, edges = "vllm:iteration_tokens_total", [1, *(2**n for n in range(3, 15)), math.inf]
    after = {(f"{name}_bucket", str(float(e))): sum(each <= e for each in steps) for e in edges}
    after[f"{name}_count", ""], after[f"{name}_sum", ""] = len(steps), sum(steps)
    return counters.metrics_of([], counters.Growth(dict.fromkeys(after, 0), after), graph_tokens)


def steps_of(shortest, longest):
    """A fifth of the steps read a prompt of between these lengths, and a few read two."""
    luck = random.Random(0)
    prompts = [1] * 56 + [2] * 8 + [0] * 256
    return [16 + sum(luck.randint(shortest, longest) for _ in range(n)) for n in prompts]


def new_session(folder, load=CHAT, model=MOE, environment=ONE_GPU, search=None, **settings):
    server = {"command": f"vllm serve {model_folder(folder.name + '-model', **model)}"}
    tables = {"server": server, "load": load, "search": search or {}}
    writer = server_session(folder, tables, environment, **settings)
    writer.save(*(Phase(name=name) for name in PHASES))
    return writer


class Optimize:
    """`launch_s` gives the whole time of a launch from its number."""

    def __init__(self, writer, steps, launch_s=lambda number: 115, host_ms=30, noise=0.01):
        self.writer, self.session, self.target = writer, writer.session, writer.session.targets[1]
        self.steps, self.launch_s, self.host_ms, self.noise = steps, launch_s, host_ms, noise
        self.luck, self.launches = random.Random(self.session.settings.seed), 0

    def run(self, phases=PHASES):
        """The profile and the kernels find nothing, but take whatever time they are given."""
        for name in phases:
            self.phase = phase = self.session.phases[name]
            phase.state = "running"
            command = ServerCommand(self.target.server)
            search_phases.propose_the_leader(SimpleNamespace(**vars(self), command=command))
            self._spend(_READING_THE_HELP_S * (name == "baseline"))
            if name in ("baseline", "settings"):
                self._search()
            elif name == "verify" and changes.in_play(self.session):
                list(Verification(self.writer, self._check).run())
            elif name in ("profile", "kernels"):
                self._spend(phase.budget_s or 0)
            phase.state = "done"
            self.writer.save(phase, self.target)
        return self.session

    def _spend(self, time_s):
        self.session.run.elapsed_s += time_s
        self.phase.spent_s += time_s
        for name, budget_s in time_plan.divide(self.session).items():
            self.session.phases[name].budget_s = budget_s

    def _launch(self, params):
        """Returns the launch's time and its figures."""
        wall_s, self.launches = self.launch_s(self.launches), self.launches + 1
        sizes = params.get(GRAPH_SIZES, "default")
        largest = 512 if sizes == "default" else json.loads(sizes)[-1]
        step_ms = [max(6 + n / 150, self.host_ms * (n > largest)) for n in self.steps]
        speed = 10 * len(step_ms) / sum(step_ms) * self.luck.lognormvariate(0, self.noise)
        found = figures(16, speed) | step_metrics(self.steps, largest)
        found |= {"e2e_mean_ms": 64 * found["tpot_mean_ms"], "output_tokens_mean": 64}
        self._spend(wall_s)
        return wall_s, found

    def _search(self):
        recorder = LaunchRecorder(self.writer)
        while step := planner.Planner(self.session, self.target).plan(can_propose=True)[1]:
            if isinstance(step, planner.EndSearchStep):
                recorder.end_search(self.target, step)
            elif isinstance(step, planner.ProposeStep):
                preparation.fit_to_the_baseline(self.writer, self.target, None)
                self.writer.save(study.propose(self.session, self.target, 1))
                self._spend(_CHOOSING_S)
            else:
                wall_s, found = self._launch(step.trial.params)
                launch = launch_of(step.trial.id, {16: found}, step.stage)
                launch.wall_s, launch.repeat = wall_s, step.repeat
                if answer_checks.is_to_be_asked(self.session, step.trial, launch):
                    launch.answers = _ANSWERS
                recorder.finish(self.target, launch, [])
                self._spend(0)

    def _check(self, check):
        applied = [self.session.changes[each] for each in check.change_ids]
        check.wall_s, found = self._launch(changes.params_of(applied, ""))
        if time_plan.left_s(self.session) < 0:
            raise time_plan.OutOfTimeError
        if check.stage == "audit":
            check.answers = _ANSWERS
        if check.stage != "audit" or is_a_timed_audit(self.session, check):
            check.results = [LoadResult(16, found)]
        self.writer.save(check)
        yield
