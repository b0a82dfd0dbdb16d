"""Every reader of users' files, by the name of its sample in `inputs`."""

from pathlib import Path

from support.paths import INPUTS

from rocmtune.core.backends.aiter.tables import table
from rocmtune.core.backends.aiter.tables.moe_list import read_moe_list
from rocmtune.core.backends.tunableop import files
from rocmtune.core.estimate import results_table
from rocmtune.core.hardware import probe_cache
from rocmtune.core.inputs.detection import InputOptions, read_inputs
from rocmtune.core.inputs.landscape import read_landscape
from rocmtune.core.kernels.runtime.winners_file import read_winners
from rocmtune.core.profiles import served_model
from rocmtune.core.profiles.readers import read_traces
from rocmtune.core.serving.accuracy.questions import read_questions
from rocmtune.core.serving.bench_results import read_sweeps
from rocmtune.core.serving.deployments import reader
from rocmtune.core.serving.run_config import describe
from rocmtune.core.serving.traffic import recording
from rocmtune.core.serving.traffic.prompt_files import read_prompts
from rocmtune.core.tuning.optimize import bundle
from rocmtune.tui import preferences

READERS = {
    "shapes.csv": lambda path: read_inputs([str(path)], InputOptions()),
    "config.json": lambda path: read_inputs([str(path)], InputOptions()),
    "bf16_tuned_gemm.csv": table.read_table,
    "untuned_fmoe.csv": lambda path: list(read_moe_list(path)),
    "tunableop_results0.csv": files.read_results,
    "best.csv": read_winners,
    "landscape.csv": read_landscape,
    "cache.json": read_landscape,
    "run.toml": lambda path: describe(path, {}),
    "serve.sh": reader.from_file,
    "compose.yaml": reader.from_file,
    "deployment.yaml": reader.from_file,
    "knobs.toml": lambda path: describe(
        None, {"server": {"command": "llama-server -m m.gguf"}, "search": {"knobs": str(path)}}
    ),
    "console.toml": lambda path: preferences.load(str(path)),
    "prompts.jsonl": read_prompts,
    "traffic.jsonl": lambda path: recording.read(path, 8),
    "traffic.csv": lambda path: recording.read(path, 8),
    "questions.jsonl": read_questions,
    "questions.csv": read_questions,
    "bench.json": lambda path: read_sweeps([path], 1),
    "rows.csv": lambda path: results_table.read_rows(path, INPUTS),
    "served_model.json": lambda path: served_model.beside(path, None),
    "probe.json": probe_cache.read,
    "bundle.json": lambda path: bundle.changes_in(path.parent),
    "trace.json": lambda path: read_traces([path]),
    "kernel_trace.csv": lambda path: read_traces([path]),
}


def targets_of(*names, **options):
    return read_inputs(names, InputOptions(**options)).targets


def read(content, name="shapes.csv", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_inputs([name], InputOptions(**options))


def names(content, **options):
    return [target.name for target in read(content, **options).targets]
