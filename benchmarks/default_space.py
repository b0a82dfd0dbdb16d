"""What a short search of a server's default space finds, on made-up servers.

Nothing here is a measurement. The product's own search runs against a formula, which draws the
effect of every setting without regard to the catalogue's gains. Each launch has 1% noise.
"""

import json
import math
import random
import statistics
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rocmtune.core.serving import space
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.run_config import describe
from rocmtune.core.serving.run_file import TomlTables
from rocmtune.core.session import store
from rocmtune.core.session.records import Device, Environment, Launch, LoadResult, Run, Trial
from rocmtune.core.session.settings import Settings, Value
from rocmtune.core.tuning.server import study

BUDGETS = (2, 4, 8, 16)
NOISE = 0.01
MI300X = Environment(
    kind="rocm",
    name="MI300X",
    arch="gfx942",
    compute_units=304,
    memory_bytes=192 << 30,
    cache_bytes=0,
    devices=tuple(map(Device, range(8))),
)
MODEL = {
    **{
        "model_type": "llama",
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "vocab_size": 128256,
    },
    **{"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8},
}
USUAL_FOUR: dict[str, list[Value]] = {
    "aiter": [1],
    "attention": ["ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN", "TRITON_ATTN"],
    "max_batched_tokens": [2048, 4096, 8192, 32768],
    "tp": [1, 2, 4],
}


@dataclass(frozen=True)
class MadeUpServer:
    """A made-up server's speed is the product of its settings' effects."""

    seed: int
    others_gain: bool
    """If this is false, a setting other than the usual four can only do harm."""

    def speed(self, changes: Mapping[str, Value]) -> float:
        """Returns the speed against the baseline's, which is 0 for a server that does not start."""
        total = 0.0
        for name, value in changes.items():
            of_setting = random.Random(f"{self.seed} {name}")
            of_value = random.Random(f"{self.seed} {name} {value}")
            if name == "aiter":
                total += of_value.gauss(0.15, 0.15)
            elif name == "attention":
                total += of_value.gauss(0, 0.07)
            elif name in ("tp", "max_batched_tokens"):
                low, today, high = (0, 3, 3) if name == "tp" else (11, 14, 15)
                peak, size = of_setting.uniform(low, high), of_setting.choice([0.003, 0.01, 0.04])
                total += size * ((today - peak) ** 2 - (math.log2(int(value)) - peak) ** 2)
            elif of_value.random() < 0.05:
                return 0.0
            elif name == "graph_sizes" and self.others_gain:
                total += of_setting.choice([0, 0, of_setting.uniform(0, 0.3)])
            else:
                effect = of_value.gauss(-0.002, 0.04 if of_setting.random() < 0.25 else 0.004)
                total += effect if self.others_gain else -abs(effect)
        return math.exp(total)


def speeds_found(folder: Path, tables: TomlTables, server: MadeUpServer) -> list[float]:
    """Returns, at each budget, the true speed of the trial that looked best."""
    target = describe(None, tables).target("benchmark")
    assert target.server is not None
    context = space.context_on(target.server, MI300X)
    searched, _ = space.resolve(ServerCommand(target.server), context, None)
    target.server = space.settled(target.server, context, searched)
    command, luck = ServerCommand(target.server), random.Random(-server.seed)
    run = Run(inputs=[], settings=Settings(seed=server.seed), created_by="", environment=MI300X)
    store.create(folder, [run, target])
    writer = store.Writer(folder)
    results: list[tuple[float, float]] = []
    params = {name: command.baseline_value(name) for name in searched}
    trial: Trial | None = Trial(target_id=1, provider="vllm", params=params, is_baseline=True)
    while trial and len(results) <= max(BUDGETS):
        speed = server.speed(
            {command.label(n): v for n, v in command.changes(trial.params).items()}
        )
        seen = speed * luck.lognormvariate(0, NOISE)
        results.append((seen, speed))
        trial.state = "complete" if speed else "failed"
        writer.save(trial)
        if speed:
            result = LoadResult(64, {"tok_s_per_gpu": 300 * seen, "tok_s_per_user": 40 * seen})
            writer.save(
                Launch(trial_id=trial.id, stage="coarse", state="complete", results=[result])
            )
        trial = study.propose(writer.session, writer.session.targets[1], len(MI300X.devices))
    writer.close()
    return [max(results[: budget + 1])[1] for budget in BUDGETS]


def main(servers: int, first_seed: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(MODEL))
        default: TomlTables = {"server": {"command": f"vllm serve {scratch} -tp 8"}}
        cases = [
            ("the usual four settings alone", default | {"space": USUAL_FOUR}, False),
            ("the default space, where the others only do harm", default, False),
            ("the default space, where the others can gain too", default, True),
        ]
        for name, tables, others_gain in cases:
            made_up = (
                MadeUpServer(s, others_gain) for s in range(first_seed, first_seed + servers)
            )
            runs = [speeds_found(Path(tempfile.mkdtemp(dir=scratch)), tables, s) for s in made_up]
            means = map(statistics.geometric_mean, zip(*runs, strict=True))
            print(
                f"{name}:", *(f"{n} trials {m:.3f}x;" for n, m in zip(BUDGETS, means, strict=True))
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:])) if sys.argv[1:] else main(60, 1000)
