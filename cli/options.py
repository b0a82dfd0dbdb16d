"""The options that commands share, and the kinds of value that options take."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from rocmtune.core.errors import InputError
from rocmtune.core.estimate import system
from rocmtune.core.estimate.kernel_model import LookupMode
from rocmtune.core.estimate.speculation import MOST_DRAFT_TOKENS
from rocmtune.core.hardware.parts import PARTS
from rocmtune.core.io.display import parse_counts, parse_duration_s
from rocmtune.core.kernels.gemm.shape import dtype_named
from rocmtune.core.serving.adapters import ADAPTERS
from rocmtune.core.session.server_run import OBJECTIVES
from rocmtune.core.session.settings import (
    DEFAULT_TRIALS,
    PRESETS,
    Evaluation,
    Sampler,
    Stack,
    Weights,
)


class _Parsed(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except InputError as error:
            self.fail(str(error), param, ctx)


def _setting(text: str) -> tuple[str, str | None]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"{text!r} should be NAME=VALUE")
    return name.strip().replace("-", "_"), None if value.lower() == "none" else value


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _share(text: str) -> float:
    share = _number(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 <= share < 1:
        example = f"{text}%" if 1 <= share < 100 and "%" not in text else "0.5% or 0.005"
        raise InputError(f"{text!r} is not a share of under 100%, such as {example}")
    return share


def _positive(text: str) -> float:
    if not 0 < _number(text) < math.inf:
        raise InputError(f"{text!r} is not a positive number")
    return float(text)


def _depths(text: str) -> tuple[int, ...]:
    words, allowed = text.replace(",", " ").split(), map(str, range(MOST_DRAFT_TOKENS + 1))
    if not words or not set(words) <= set(allowed):
        raise InputError(f"{text!r} is not a list of depths from 0 to {MOST_DRAFT_TOKENS}")
    return tuple(map(int, words))


def _weights(text: str) -> str:
    if (dtype := dtype_named(text)) not in get_args(Weights):
        raise InputError(f"{text!r} is not one of {', '.join(get_args(Weights))}")
    return str(dtype)


COUNTS = _Parsed("N,N,...", parse_counts)
DEPTHS = _Parsed("N,N,...", _depths)
POSITIVE = _Parsed("number", _positive)
PART = click.Choice(list(PARTS), case_sensitive=False)
SETTING = _Parsed("NAME=VALUE", _setting)
SHARE = _Parsed("share", _share)
DURATION = _Parsed("duration", parse_duration_s)
TOKEN_COUNTS = _Parsed("M,M,...", parse_counts)
WEIGHTS = _Parsed("bf16|fp8|mxfp4|...", _weights)


class LateChoice(click.Choice):  # type: ignore[type-arg]
    """This choice lists its values only when it is used, as listing them imports more modules."""

    def __init__(self, list_values: Callable[[], Sequence[str]]) -> None:
        self._list_values, self.case_sensitive = list_values, True

    @property
    def choices(self) -> Sequence[str]:  # type: ignore[override]
        return self._list_values()


F = TypeVar("F", bound=Callable[..., Any])

CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


def _stacked(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def sampler_option(function: F) -> F:
    return click.option("--sampler", type=click.Choice(get_args(Sampler)), help="[model]")(function)


def stack_option(function: F) -> F:
    return click.option(
        "--stack",
        type=click.Choice(get_args(Stack)),
        help="What must load the winners [auto: the server that is installed, else builtin].",
    )(function)


def input_options(function: F) -> F:
    return _stacked(
        stack_option,
        click.option("--tp", type=click.IntRange(min=1), help="Tensor parallelism of a model [1]."),
        click.option(
            "--tokens",
            type=TOKEN_COUNTS,
            help="Token counts to expand a model at [1,16,32,64,128,256,512,2048].",
        ),
        click.option(
            "--dtype",
            type=click.Choice(["bf16", "fp16"]),
            help="Take every shape as a plain GEMM of this type.",
        ),
    )(function)


def trace_options(function: F) -> F:
    return _stacked(
        click.option(
            "--min-share",
            type=SHARE,
            default="1%",
            help="Leave out of a trace's queue what has less of its time [1%].",
        ),
        click.option(
            "--capture",
            multiple=True,
            type=click.Path(exists=True, path_type=Path),
            help="A trace of the graph capture, or a folder of them [capture_traces, beside it].",
        ),
        click.option("--gpu", type=PART, help="The part that a trace is from, if it does not say."),
        click.option(
            "--probe",
            type=click.Path(path_type=Path),
            metavar="FILE",
            help="`rocmtune probe --json` of the machine that a trace is from.",
        ),
        click.option(
            "--clock",
            type=POSITIVE,
            metavar="MHZ",
            help="The clock that a trace's GPU sustained, to derate the table's peaks by.",
        ),
    )(function)


def load_options(function: F) -> F:
    count = click.IntRange(min=1)
    limit: dict[str, Any] = {"multiple": True, "metavar": "[p99:]MS"}
    return _stacked(
        click.option("--traffic", metavar="FILE", help="Chats, a log of requests or a trace."),
        click.option("--isl", type=count, help="Tokens in a made-up prompt [1024]."),
        click.option("--osl", type=click.IntRange(min=2), help="Tokens in a reply [256]."),
        click.option("--prefix-tokens", type=count, help="Shared tokens before each prompt."),
        click.option("--turns", type=count, help="Turns in a made-up conversation [1]."),
        click.option(
            "--think-time", type=POSITIVE, metavar="SECONDS", help="The pause between turns."
        ),
        click.option("--prompts", metavar="FILE", help="Real prompts, in place of --isl."),
        click.option("--concurrency", metavar="N,N,...", help="Streams to sweep [4,16,64]."),
        click.option("--rate", metavar="R,R,...", help="Requests a second, in their place."),
        click.option("--speed", metavar="X,X,...", help="Or multiples of a trace's own rate."),
        click.option("--ttft", **limit, help="Limit on the time to the first token."),
        click.option("--tpot", **limit, help="Limit on the time for each further token."),
    )(function)


def server_options(function: F) -> F:
    return _stacked(
        click.option("--framework", type=click.Choice(list(ADAPTERS)), help="[from the command]"),
        click.option(
            "--model", help="With --framework, in place of a command; or the model of a trace."
        ),
        click.option("--gpus", type=click.IntRange(min=1), help="The most GPUs a server may use."),
        load_options,
        click.option("--objective", type=click.Choice(list(OBJECTIVES)), help="[tok_s_per_gpu]"),
        click.option(
            "--space",
            multiple=True,
            metavar="NAME=V,V,...",
            help="Search this setting, flag or variable; and the default space only if the run "
            "file has default_space = true. May be repeated.",
        ),
        click.option(
            "--knobs",
            type=click.Path(resolve_path=True, readable=False),
            metavar="FILE",
            help="Your additions to the catalogue that `rocmtune knobs` lists.",
        ),
        click.option("--allow-lossy", is_flag=True, help="Also search what can change answers."),
        click.option(
            "--accuracy",
            metavar="FILE",
            help="Questions with answers. Lossy settings are searched, and must hold their score.",
        ),
        click.option(
            "--accuracy-command",
            metavar="'score.py {url}'",
            help="A command that prints a score, in place of --accuracy.",
        ),
        click.option("--max-loss", metavar="SHARE", help="The score that may be lost [2%]."),
    )(function)


session_argument = click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
dry_run_option = _stacked(
    click.option("--dry-run", is_flag=True, help="Show a server's plan, and start nothing."),
    click.option(
        "--start-time",
        "start_s",
        type=DURATION,
        help="For --dry-run: how long the server takes to start [as recent sessions measured].",
    ),
)
time_option = click.option(
    "--time",
    "time_s",
    type=DURATION,
    help="Time for the whole session, such as 10m or 8h.",
)
_command_option = click.option(
    "--command", metavar="'vllm serve ...'", help="The server's command, in place of a run file."
)
_session_option = click.option(
    "--session",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The session's folder [one named after the inputs, in your data folder].",
)
_device_option = click.option("--device", metavar="auto|cpu|0,1", help="Where to run [auto].")
console_option = click.option("--console", is_flag=True, help="Watch and steer it in the console.")


def budget_options(function: F) -> F:
    return _stacked(
        click.option(
            "--trials",
            type=click.IntRange(min=1),
            help=f"Distinct candidates per target, baseline included [{DEFAULT_TRIALS}].",
        ),
        time_option,
        click.option(
            "--strategy",
            type=click.Choice(["bayesian", "mutate", "grid", "random"]),
            help="How a server is searched [bayesian].",
        ),
    )(function)


def place_options(function: F) -> F:
    return _stacked(
        _session_option,
        _device_option,
        click.option(
            "--ray",
            metavar="auto|HOST:PORT|none",
            help="Time kernels on a Ray cluster's free GPUs.",
        ),
    )(function)


set_option = click.option(
    "--set",
    "settings",
    multiple=True,
    type=SETTING,
    help="Override one of `rocmtune settings`. May be repeated.",
)
system_option = click.option(
    "--system", type=click.Choice(system.NAMES, case_sensitive=False), help="The GPU to model."
)
weights_option = click.option(
    "--weights",
    type=WEIGHTS,
    help="The type of the model's weights [its config's].",
)
mode_option = click.option(
    "--mode",
    type=click.Choice(get_args(LookupMode), case_sensitive=False),
    default="hybrid",
    help="Where kernels' times come from [hybrid].",
)
database_option, new_database_option = (
    click.option(
        "--database",
        type=click.Path(exists=must_exist, dir_okay=False, path_type=Path),
        metavar="FILE",
        help="A performance database [the one in your data folder].",
    )
    for must_exist in (True, False)
)


def models_option(*, required: bool) -> Callable[[F], F]:
    return click.option(
        "--models",
        type=click.Path(path_type=Path),
        required=required,
        metavar="DIR",
        help="Holds the folder that each row's model_config names.",
    )


def evaluation_options(function: F) -> F:
    return _stacked(
        click.option(
            "--evaluation",
            type=click.Choice(get_args(Evaluation)),
            help="Launch a server's trials, let the estimator lead, or only estimate "
            "[real; for optimize, hybrid where it can].",
        ),
        system_option,
        weights_option,
    )(function)


def server_session_options(function: F) -> F:
    return _stacked(_session_option, _device_option, server_options, set_option, console_option)(
        function
    )


def phase_options(function: F) -> F:
    return _stacked(
        click.argument("inputs", nargs=-1, metavar="[RUN.toml | SESSION]", type=click.Path()),
        _command_option,
        server_session_options,
    )(function)


def change_options(function: F) -> F:
    return _stacked(
        click.option(
            "--change",
            "changes",
            multiple=True,
            metavar="NAME=VALUE|PATH",
            help="A change of your own: settings, exported tables, or a bundle. May be repeated.",
        ),
        click.option(
            "-o",
            "--output",
            type=click.Path(path_type=Path),
            metavar="DIR",
            help="Write the bundle here too.",
        ),
    )(function)


def tune_options(function: F) -> F:
    return _stacked(
        click.argument("inputs", nargs=-1, metavar="[INPUT... | SESSION]", type=click.Path()),
        place_options,
        click.option(
            "--preset",
            type=click.Choice(list(PRESETS)),
            help="12, 32 or 128 trials, with finalists and confirmation to match [normal].",
        ),
        budget_options,
        click.option("--seed", type=int, help="Seeds the search and the test data [0]."),
        sampler_option,
        click.option(
            "--cache",
            type=click.Choice(["cold", "warm"]),
            help="Time with the inputs out of the cache, as in serving, or in it [cold].",
        ),
        click.option(
            "--retune", is_flag=True, default=None, help="Also tune what the stack's tables have."
        ),
        input_options,
        trace_options,
        _command_option,
        server_options,
        evaluation_options,
        set_option,
    )(function)
