"""The performance database, and the four ways of answering from it."""

import contextlib
import sqlite3

import pytest
from support.estimates import case_of, estimator_of, true_us

from rocmtune.core.errors import InputError
from rocmtune.core.estimate import database, operations
from rocmtune.core.estimate.database import KernelRow
from rocmtune.core.estimate.kernel_model import NoDataError


def gemm(m, n=8192, k=8192):
    return operations.op("gemm", "bf16", "", m, n, k)


def row(m, time_us=None, **fields):
    usual = {"hardware": "mi300x", "stack": "vllm", "software": "1", "source": "test"}
    sizes = {"family": "gemm", "dtype": "bf16", "variant": "", "sizes": f"{m}x8192x8192"}
    return KernelRow(time_us=time_us or true_us(m), **usual | sizes | fields)


def kernels(mode):
    return estimator_of(mode).simulator.kernels


@pytest.fixture
def timed():
    database.add(database.usual_path(), [row(2**power) for power in range(11)])


def test_silicon_answers_only_from_measurements(timed):
    model = kernels("silicon")
    assert model.time_of(gemm(64))[:2] == (true_us(64), "measured")
    assert model.time_of(gemm(384))[:2] == (pytest.approx(true_us(384), rel=0.04), "interpolated")
    with pytest.raises(NoDataError, match="no timing near gemm 16384x8192x8192 bf16 on MI300X"):
        model.time_of(gemm(16384))
    with pytest.raises(NoDataError, match="no timing like rms_norm"):
        estimator_of("silicon").metrics(case_of())


def test_hybrid_fades_from_the_nearest_measurement_to_the_roofline(timed):
    hybrid, empirical = kernels("hybrid"), kernels("empirical")
    shapes = [gemm(1024), gemm(4096), gemm(16384), gemm(1 << 17)]
    ratios = [hybrid.time_of(op).time_us / empirical.time_of(op).time_us for op in shapes]
    assert ratios[0] > ratios[1] > ratios[2] > ratios[3] == 1
    origins = [hybrid.time_of(op).origin for op in shapes]
    assert origins == ["measured", "extrapolated", "extrapolated", "empirical"]
    assert {empirical.time_of(op).origin for op in shapes} == {"empirical"}


def test_the_bound_is_the_slower_side_of_the_roofline(timed):
    model = kernels("sol")
    assert model.time_of(gemm(1))[:2] == (pytest.approx(2 * 8192**2 / 5.3e6, rel=0.001), "sol")
    assert model.time_of(gemm(8192)).time_us == pytest.approx(2 * 8192**3 / 1307.4e6, rel=0.001)


def test_only_this_gpus_latest_software_counts_and_the_frameworks_own_comes_first():
    rows = [
        row(8, 11, taken_at=1, software="old"),
        row(999, 12, taken_at=1, software="old"),
        row(8, 13, taken_at=2),
        row(8, 14, taken_at=3, stack="torch"),
        row(8, 15, taken_at=4, hardware="mi325x"),
    ]
    database.add(database.usual_path(), rows)
    assert kernels("silicon").time_of(gemm(8)).time_us == 13
    with pytest.raises(NoDataError):
        kernels("silicon").time_of(gemm(999))


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("PRAGMA user_version=99", "has format 99; upgrade"),
        ("PRAGMA application_id=1", "is not a rocmtune performance database"),
        (None, "is damaged"),
    ],
)
def test_a_database_that_is_not_ours_to_use_is_left_as_it_is(timed, statement, cause):
    path = database.usual_path()
    if statement:
        with contextlib.closing(sqlite3.connect(path)) as connection:
            connection.execute(statement)
    else:
        path.write_bytes(b"x" * 5000)
    before = path.read_bytes()
    with pytest.raises(InputError, match=cause):
        database.add(path, [row(3)])
    assert path.read_bytes() == before
