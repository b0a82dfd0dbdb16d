"""AITER's Triton GEMMs or MXFP4 experts, tuned on an NVIDIA GPU and loaded through the plug-in.

python benchmarks/aiter_triton.py AITER_CHECKOUT [--experts fp8|bf16] [--folder DIR] [--trials N]

The kernels and lookups are AITER's own, and the baseline has AITER's tiles for gfx950. So a gain
shows that the search and the export work, and says nothing of an AMD GPU. Of the checkout it needs
only aiter/ops/shuffle.py, aiter/jit/utils/torch_guard.py and, in aiter/ops/triton, the folders
gemm, moe, _triton_kernels, utils and configs. With `--device cpu`, small shapes run in the
interpreter.
"""

import argparse
import importlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

from rocmtune.core.backends.aiter import tile_families, triton_gemm
from rocmtune.core.kernels import registry
from rocmtune.core.plug_in import aiter_tiles, files
from rocmtune.core.session import ranking, store
from rocmtune.core.session.records import Target
from rocmtune.core.session.state import Session

SHIM = Path(__file__).resolve().parents[1] / "tests/support/aiter_triton_only"
ROCMTUNE = [sys.executable, "-c", "from rocmtune.cli.main import main; main()"]
# By the name of a list, each shape is B, M, N and K, a type and a variant. vLLM's layer leads the
# first list to its family, and the others are named after theirs.
SHAPES = {
    "gpt-oss": [(1, 16, 5120, 2880, "bf16", "")],
    tile_families.A8W8.name: [(1, 32, 7168, 8192, "fp8", "scaleAB")],  # Llama-3-70B at TP 8
    tile_families.PER_TOKEN.name: [(1, 32, 6144, 4096, "fp8", "")],  # Qwen3-8B
    # The rest are DeepSeek-R1's at TP 8.
    tile_families.BLOCK_SCALE.name: [
        (1, 32, 2112, 7168, "fp8", "block scales"),
        (1, 512, 7168, 2048, "fp8", "block scales"),
    ],
    tile_families.SHUFFLED_BLOCK_SCALE.name: [(1, 32, 7168, 2048, "fp8", "block scales")],
    tile_families.BATCHED_A16W16.name: [(16, 32, 128, 512, "bf16", "")],
    tile_families.BATCHED_FP8.name: [(16, 32, 512, 128, "fp8", "")],
}
# These are gpt-oss-20b's experts on one GPU, and a few narrow ones for the interpreter.
EXPERTS, FEW_EXPERTS = "M=32,N=2880,E=32,topk=4", "M=3,N=120,E=2,topk=2"
SETTINGS = ("finalists=3", "precise_ms=30", "confirm_ms=200", "confirm_rounds=1")


def write_lists(folder: Path, *, is_interpreted: bool) -> list[Path]:
    paths = []
    for number, (name, shapes) in enumerate(SHAPES.items()):
        if is_interpreted:
            # The interpreter is slow, and its arithmetic in bf16 is wrong.
            batch, *_, dtype, variant = shapes[0]
            traits = filter(None, [variant, "fp16 output" if dtype == "fp8" else ""])
            dtype = dtype.replace("bf16", "fp16")
            shapes = [(min(batch, 2), 9 + number, 128, 512, dtype, " and ".join(traits))]
        lines = ["B,M,N,K,dtype,variant", *(",".join(map(str, shape)) for shape in shapes)]
        paths.append(folder / f"{name}.csv")
        paths[-1].write_text("\n".join(lines) + "\n")
    return paths


def inputs_of(arguments: argparse.Namespace, folder: Path) -> list[str | Path]:
    is_interpreted = arguments.device == "cpu"
    if not arguments.experts:
        return list(write_lists(folder, is_interpreted=is_interpreted))
    sizes = FEW_EXPERTS if is_interpreted else EXPERTS
    return [f"moe:{sizes},K=2880,dtype=fp4,activations={arguments.experts}"]


def check_in_this_process(folder: Path, target_ids: list[int]) -> None:
    """Loads the plug-in as vLLM does, and prints a line of JSON for each winner that AITER runs.

    It stops at the first failure, which may have spoilt the GPU's context.
    """
    import torch

    from rocmtune.core.measure.buffers import BenchmarkBuffers

    [entry_point] = importlib.metadata.entry_points(group="vllm.general_plugins", name=files.NAME)
    entry_point.load()()
    lookups: Any = importlib.import_module(aiter_tiles.MODULE)
    carried, answers = lookups._get_gemm_config_cached, []

    def noting(*arguments: Any) -> Any:
        answers.append((carried(*arguments), carried.__wrapped__(*arguments)))
        return answers[-1][0]

    lookups._get_gemm_config_cached = noting
    session = store.load(folder)
    environment = session.run.environment
    assert environment is not None
    device = torch.device("cpu")
    if environment.kind != "cpu":
        torch.cuda.set_device(device := torch.device("cuda", environment.devices[0].index))
    for target in (session.targets[each] for each in target_ids):
        winner = ranking.leaderboard_of(session, target).replacement
        assert winner is not None
        name, spec = registry.routed(target, session.discoveries[target.id])
        workload = registry.workload(name, spec)
        kernel = registry.family(name).baseline.bind(workload, {}, environment)
        answers.clear()
        BenchmarkBuffers(workload, device, 1, 1).check_alone(kernel, session.settings.tolerance_eps)
        if target.family == "moe":
            assert sys.modules[f"{files.NAME}.winners"].used, "the plug-in ran no winner"
        else:
            (tiles, is_tuned), (_, was_tuned) = answers[-1]
            assert tiles == triton_gemm.tiles_of(winner.params), f"the lookup returned {tiles}"
            assert is_tuned == was_tuned, "the plug-in changed is_tuned"
        print(json.dumps({"loaded": target.id}), flush=True)


def loaded_winners(folder: Path, target_ids: list[int]) -> set[int]:
    """Returns the targets whose winners ran correctly in a process with the export active."""
    loaded: set[int] = set()
    while target_ids:
        command = ["bash", "-c", 'source "$0" && exec "$@"', str(folder / "export/activate.sh")]
        command += [sys.executable, __file__, str(folder / "session"), "--check"]
        ran = subprocess.run([*command, *map(str, target_ids)], stdout=subprocess.PIPE, text=True)
        lines = [line for line in ran.stdout.splitlines() if line.startswith('{"loaded"')]
        loaded |= {json.loads(line)["loaded"] for line in lines}
        target_ids = target_ids[len(lines) + 1 :]
    return loaded


def row_of(session: Session, target: Target, loaded: set[int]) -> tuple[list[str], bool]:
    """Returns a target's cells and whether all went well, and prints each of its failures."""
    board, found = ranking.leaderboard_of(session, target), session.discoveries.get(target.id)
    trials = [trial for trial in session.trials_of(target) if trial.failure or trial.results]
    for trial in filter(lambda each: each.failure, trials):
        print(f"{target.name}, {trial.params or 'the baseline'}: {trial.failure}", file=sys.stderr)
    rival = board.replacement or next((t for t in board.ranked if not t.is_baseline), None)
    family = str(found.spec.get("tiles") or found.spec.get("kernel", "")) if found else ""
    before, after = board.value_of(board.baseline), board.value_of(rival)
    if not (rival and before and after):
        cause = target.failure or (found and found.note) or target.state
        print(f"{target.name} has no result: {cause}", file=sys.stderr)
        return [family[:34], target.name, *[""] * 4, "FAILED", "", ""], False
    failed = sum(bool(trial.failure) for trial in trials)
    state = "no winner" if not board.replacement else "yes" if target.id in loaded else "NO"
    return [
        *(family[:34], target.name, f"{len(trials) - 1} ({failed} failed)"),
        *(f"{before:.1f}", f"{after:.1f}", f"{board.verdict.speedup:.2f}" if board.verdict else ""),
        *(str(board.outcome), state, " ".join(str(v or "-") for v in rival.params.values())),
    ], state != "NO"


def report(session: Session, loaded: set[int], seconds: list[float]) -> bool:
    environment = session.run.environment
    assert environment is not None
    rows, is_well = [], True
    for target in session.targets.values():
        try:
            row, went_well = row_of(session, target, loaded)
            rows.append(row)
        except Exception:
            traceback.print_exc()
            went_well = False
        is_well &= went_well
    where = "Triton's interpreter" if environment.kind == "cpu" else f"NVIDIA: {environment.name}"
    versions = ", ".join(f"{name} {version}" for name, version in environment.toolchain.items())
    print(f"\nAITER's Triton kernels on {where} ({versions}). These are not AMD's figures.")
    print("The baseline has AITER's tiles for gfx950, which were never meant for this device.\n")
    header = ["family", "shape", "candidates", "baseline us", "best us", "speed-up", "verdict"]
    for row in ([*header, "loaded by the plug-in", "tiles"], ["---"] * 9, *rows):
        print(f"| {' | '.join(row)} |")
    print("\ntune {:.0f} s, export {:.0f} s, check {:.0f} s".format(*seconds))
    return is_well and bool(loaded)


def measure(arguments: argparse.Namespace, folder: Path) -> bool:
    search_path = filter(None, [str(SHIM), os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(search_path)
    os.environ["ROCMTUNE_AITER_SOURCE"] = str(arguments.checkout.resolve())
    if arguments.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    tune = ["tune", *inputs_of(arguments, folder), "--stack", "vllm"]
    tune += ["--session", folder / "session", "--device", arguments.device]
    tune += ["--trials", arguments.trials, "--time", arguments.time]
    tune += [word for setting in (*SETTINGS, *arguments.set) for word in ("--set", setting)]
    # The export's own check would compile each kernel again at other token counts, one at a time.
    export = ["export", folder / "session", "--format", "stack", "-o", folder / "export"]
    seconds = []
    for command in (tune, export if arguments.check_the_export else [*export, "--no-check"]):
        started_at = time.monotonic()
        subprocess.run([*ROCMTUNE, *map(str, command)], stdout=sys.stderr)
        seconds.append(time.monotonic() - started_at)
    session, started_at = store.load(folder / "session"), time.monotonic()
    won = [t.id for t in session.targets.values() if ranking.leaderboard_of(session, t).replacement]
    loaded = loaded_winners(folder, won)
    return report(session, loaded, [*seconds, time.monotonic() - started_at])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the folder that holds AITER's `aiter`")
    parser.add_argument(
        "--experts", choices=["fp8", "bf16"], help="tune only MXFP4 experts, with such tokens"
    )
    parser.add_argument("--folder", type=Path, help="keep the session and the export here")
    parser.add_argument("--device", default="0")
    parser.add_argument("--trials", default="20")
    parser.add_argument("--time", default="50s", help="the limit of the search")
    parser.add_argument("--set", action="append", default=[], help="a setting of `rocmtune tune`")
    parser.add_argument("--check-the-export", action="store_true", help="as `export` does")
    parser.add_argument("--check", type=int, nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.check:
        return check_in_this_process(arguments.checkout, arguments.check)
    needed = f"aiter/ops/triton/{'moe' if arguments.experts else 'gemm'}"
    if not (arguments.checkout / needed).is_dir():
        parser.error(f"{arguments.checkout} has no {needed}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        sys.exit(not measure(arguments, folder))


if __name__ == "__main__":
    main()
