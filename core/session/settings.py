"""Defines every setting that steers a session, with its default and its limits."""

import difflib
from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from rocmtune.core.errors import InputError

DEFAULT_TRIALS = 32
FIXED_SCHEDULE_SAMPLES = 20
BUILT_IN_STACK = "builtin"
Value = bool | int | float | str
"""The value of a kernel's parameter, or of a server's flag or variable.

For a flag, True is the bare flag, and False is its absence or its negation.
"""
Sampler = Literal["model", "tpe", "random", "grid"]
Evaluation = Literal["real", "hybrid", "model"]
Weights = Literal["bf16", "fp16", "fp8", "int8", "fp4", "int4"]
Stack = Literal["auto", "vllm", "atom", "sglang", "torch", "builtin"]

# Timings taken under different values of these cannot be ranked together.
TIMING_CONDITIONS = ("cache", "rotate_factor", "bundle", "sample_us", "max_bundle")

PRESETS = {
    "quick": {"trials": 12, "finalists": 3, "confirm_rounds": 1},
    "normal": {"trials": DEFAULT_TRIALS, "finalists": 10, "confirm_rounds": 2},
    "thorough": {"trials": 128, "finalists": 16, "confirm_rounds": 3},
}


class Settings(BaseModel):
    """A session's settings. Each field is a name that `--set` takes, and is stored by that name."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    device: str = Field(
        "auto", pattern=r"^(auto|cpu|\d+(,\d+)*)$", description="auto, cpu, or GPU numbers (0,1)"
    )
    ray: str | None = Field(
        None,
        pattern=r"^(auto|[\w.\[\]:-]+:\d{1,5})$",
        description="auto, or a Ray head's HOST:PORT",
    )
    stack: Stack = Field("auto", description="what must load the winners; see --stack")
    retune: bool = Field(False, description="also tune shapes that the stack's tables have")
    collect: bool = Field(False, description="only time what runs today; see `rocmtune collect`")
    trials: int | None = Field(
        None,
        ge=1,
        description=f"distinct candidates per target, baseline included ({DEFAULT_TRIALS} "
        "unless there is a time budget)",
    )
    time_s: float | None = Field(None, gt=0, description="tuning time for the whole session")
    seed: int = Field(0, description="seeds the search and the test data")
    sampler: Sampler = Field("model", description="model, tpe, random or grid")
    warm_start: bool = Field(True, description="learn from earlier sessions on this setup too")
    startup_trials: int = Field(6, ge=1, description="results that TPE waits for")
    lookahead: int = Field(6, ge=1, description="candidates compiling or waiting, per target")

    cache: Literal["cold", "warm"] = Field("cold", description="cold or warm last-level cache")
    rotate_factor: float = Field(
        4.0, ge=1, le=64, description="memory read between two uses of an input, in cache sizes"
    )
    sample_us: float = Field(500.0, gt=0, description="a bundle is sized to last this long")
    max_bundle: int = Field(128, ge=1, le=10_000, description="most runs in an adaptive bundle")
    bundle: int | None = Field(None, ge=1, le=10_000, description="exact runs per sample")
    warmup_ms: float = Field(25.0, ge=0, le=60_000, description="work done to wake an idle device")
    coarse_ms: float = Field(5.0, gt=0, description="time aimed for by a coarse timing")
    coarse_min_samples: int = Field(2, ge=1, description="fewest samples in a coarse timing")
    coarse_max_samples: int = Field(3, ge=1, description="most samples in a coarse timing")
    finalists: int = Field(10, ge=1, description="candidates that are timed precisely")
    precise_ms: float = Field(100.0, gt=0, description="time aimed for by a precise timing")
    precise_min_samples: int = Field(5, ge=1, description="fewest samples in a precise timing")
    precise_max_samples: int = Field(20, ge=1, description="most samples in a precise timing")
    runs: int | None = Field(None, ge=1, description="exact samples in a precise timing")
    budget_samples: int | None = Field(
        None,
        ge=1,
        description=f"a candidate's lifetime budget, in bundles ({FIXED_SCHEDULE_SAMPLES}, or "
        "what the counts above need)",
    )

    confirm_ms: float = Field(1000.0, gt=0, description="time aimed for by a confirmation")
    confirm_samples: int = Field(40, ge=1, le=10_000, description="most pairs in its first round")
    confirm_rounds: int = Field(
        2, ge=1, le=4, description="rounds, each 3 times the last, while it is inconclusive"
    )
    placements: int | None = Field(
        None,
        ge=1,
        le=8,
        description="places in memory that a confirmation uses (4 to 8; 1 on a CPU)",
    )
    margin: float = Field(0.01, ge=0, lt=1, description="a smaller difference is a tie")
    confidence: float = Field(0.95, ge=0.5, lt=1, description="holds for all verdicts together")
    tolerance_eps: float = Field(3.0, gt=0, description="largest error, in the dtype's epsilons")

    saturation: float | None = Field(
        0.95, gt=0, le=1, description="a target this close to its roof takes no more budget"
    )
    retakes: int = Field(2, ge=0, description="times that a disturbed timing is taken again")
    quiet_wait_s: float = Field(30.0, ge=0, description="longest wait for a disturbance to pass")

    run_timeout_s: float = Field(60.0, gt=0, description="a silent candidate has hung after this")
    compile_timeout_s: float = Field(120.0, gt=0, description="longest compilation")
    start_timeout_s: float = Field(300.0, gt=0, description="longest start of a worker")
    library_timeout_s: float = Field(
        7200.0, gt=0, description="longest build or tuning run of one of the stack's libraries"
    )
    compile_workers: int | None = Field(
        None, ge=1, description="compiling processes (the free cores, up to 32)"
    )
    recycle_after: int = Field(1000, ge=1, description="jobs after which a worker is replaced")

    strategy: Literal["bayesian", "mutate", "grid", "random"] = Field(
        "bayesian", description="servers: bayesian, mutate, grid or random"
    )
    evaluation: Evaluation = Field("real", description="servers: real, hybrid or model")
    system: str | None = Field(None, description="servers: the GPU to model (this machine's)")
    weights: Weights | None = Field(None, description="servers: the weights' type (the config's)")
    side_by_side: int | None = Field(
        None, ge=1, description="servers: most that are searched at once (as many as fit)"
    )
    live_changes: bool = Field(
        True, description="servers: try scheduler limits and tables in a running server"
    )
    baseline_repeats: int = Field(3, ge=1, description="servers: baseline launches in the search")
    server_finalists: int = Field(3, ge=1, description="servers: leaders that are launched again")
    confirm_pairs: int = Field(
        5, ge=3, le=100, description="servers: times confirm_rounds, the most pairs of launches"
    )
    patience: int | None = Field(
        10, ge=1, description="servers: trials that may leave the front where it is"
    )
    hopeless: float | None = Field(
        0.25, gt=0, lt=1, description="servers: a sweep this far behind, or past a limit, is cut"
    )
    kernel_trials: int | None = Field(
        None, ge=1, description="optimize: candidates per kernel (32; 128 with a time budget)"
    )
    profile_s: float = Field(
        2.0, gt=0, le=600, description="servers: least time that the profiler records"
    )
    answer_tolerance: float = Field(
        0.06, ge=0, description="servers: a mean shift in log-probabilities that is still rounding"
    )
    launch_timeout_s: float = Field(
        2700.0, gt=0, description="servers: longest wait for the first token"
    )
    request_timeout_s: float = Field(600.0, gt=0, description="servers: longest silence of a reply")
    release_timeout_s: float = Field(
        900.0, gt=0, description="servers: longest wait for GPU memory that has stopped falling"
    )

    @model_validator(mode="after")
    def _check_counts(self) -> "Settings":
        if self.ray not in (None, "auto") and not 0 < int(str(self.ray).split(":")[-1]) < 1 << 16:
            raise ValueError(f"--ray {self.ray}: a port is a number from 1 to 65535")
        for stage in ("coarse", "precise"):
            if getattr(self, f"{stage}_min_samples") > getattr(self, f"{stage}_max_samples"):
                raise ValueError(f"{stage}_min_samples is above {stage}_max_samples")
        if self.lifetime_samples < self._samples_needed:
            raise ValueError(
                f"budget_samples={self.budget_samples} cannot hold the coarse and precise samples "
                f"and their warm-ups, which need {self._samples_needed}"
            )
        return self

    @property
    def _samples_needed(self) -> int:
        # Two runs to estimate, a warm-up for each stage, and a first call in a replaced worker.
        untimed = 5
        precise = self.runs or self.precise_min_samples
        return untimed + self.coarse_max_samples + precise

    @property
    def lifetime_samples(self) -> int:
        """Returns the most bundles that one candidate may be run for."""
        return self.budget_samples or max(FIXED_SCHEDULE_SAMPLES, self._samples_needed)

    @property
    def trial_limit(self) -> int | None:
        """Returns the most candidates for each target, or None if only time ends the search."""
        return 1 if self.collect else self.trials or (None if self.time_s else DEFAULT_TRIALS)

    def overridden(self, overrides: Mapping[str, object]) -> "Settings":
        """Returns a copy with these values, or raises an InputError that names the one at fault."""
        known = list(Settings.model_fields)
        for name in overrides:
            if name not in known:
                close = difflib.get_close_matches(name, known, n=1)
                hint = f"did you mean {close[0]}?" if close else "`rocmtune settings` lists them"
                raise InputError(f"there is no setting {name!r}; {hint}")
        try:
            return Settings.model_validate({**self.model_dump(), **overrides})
        except ValidationError as error:
            problem = error.errors()[0]
            cause = problem["msg"].removeprefix("Value error, ")
            if not problem["loc"]:
                raise InputError(cause) from None
            name = str(problem["loc"][0])
            if problem["type"] == "string_pattern_mismatch":
                cause = f"should be {Settings.model_fields[name].description}"
            raise InputError(f"{name}={problem['input']}: {cause[0].lower()}{cause[1:]}") from None
