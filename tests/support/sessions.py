"""Builders of environments and sessions, for tests that need no engine."""

from rocmtune.core.kernels.gemm.shape import GemmShape
from rocmtune.core.session import store
from rocmtune.core.session.records import Environment, Run, Trial, Verdict
from rocmtune.core.session.settings import Settings

CPU = Environment(
    kind="cpu",
    name="Test CPU",
    arch="x86_64",
    compute_units=1,
    memory_bytes=1 << 33,
    cache_bytes=1 << 16,
)


def amd_environment(arch="gfx942", triton="3.6.0"):
    units, lds_kib, xcds = {
        "gfx90a": (104, 64, 1),
        "gfx942": (304, 64, 8),
        "gfx950": (256, 160, 8),
    }[arch]
    return Environment(
        kind="rocm",
        name=f"Test {arch}",
        arch=arch,
        compute_units=units,
        memory_bytes=1 << 37,
        cache_bytes=256 << 20,
        lds_bytes=lds_kib << 10,
        xcds=xcds,
        toolchain={"triton": triton},
    )


def new_session(folder, shapes=((4, 32, 64),), environment=CPU, **settings):
    """An open writer on a session with no trials."""
    folder.mkdir(parents=True, exist_ok=True)
    run = Run(
        inputs=["shapes.csv"],
        settings=Settings(**settings),
        created_by="test",
        environment=environment,
    )
    store.create(folder, [run, *(GemmShape(*shape).target("test") for shape in shapes)])
    return store.Writer(folder)


def add_trial(writer, coarse=None, precise=None, *, target_id=1, **fields):
    times = {"coarse": coarse, "precise": precise}
    results = {stage: {"time_us": float(value)} for stage, value in times.items() if value}
    is_baseline = fields.get("is_baseline", False)
    defaults = {
        "provider": "vendor" if is_baseline else "cpu",
        "params": {} if is_baseline else {"block_m": 16 * len(writer.session.trials)},
        "state": "complete" if results else "queued",
    }
    trial = Trial(target_id=target_id, results=results, **(defaults | fields))
    writer.save(trial)
    return trial


def add_verdict(writer, trial, outcome, speedup=1.2, repeat=0):
    writer.save(
        Verdict(
            trial_id=trial.id,
            outcome=outcome,
            speedup=speedup,
            speedup_low=speedup - 0.05,
            speedup_high=speedup + 0.05,
            value=10.0,
            baseline_value=10.0 * speedup,
            pairs=20,
            repeat=repeat,
            alpha=0.05,
        )
    )
