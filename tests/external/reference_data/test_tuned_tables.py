"""AITER's and TunableOp's published tables and lists are read, and written back unchanged."""

from pathlib import Path

import pytest
from support.aiter_tables import merged
from support.commands import rows_of
from support.readers import targets_of

from rocmtune.core.backends.aiter.tables import checks, sources
from rocmtune.core.backends.aiter.tables.table import read_table
from rocmtune.core.backends.tunableop import files
from rocmtune.core.inputs.detection import InputOptions, read_inputs


def test_every_real_table_is_recognised_without_its_name_and_written_back_whole(shared_data):
    paths = [path for path in (shared_data / "aiter").glob("*.csv") if "untuned" not in path.name]
    assert len(paths) == 9
    for path in paths:
        Path("table.csv").write_bytes(path.read_bytes())
        [family] = read_table(Path("table.csv")).kinds
        assert family.stem in path.name
        original, ours = rows_of(path.read_text()), merged("table.csv", str(path))
        assert [{name: row[name] for name in original[0]} for row in ours] == original
        assert not [f for f in checks.check(sources.read_tables([str(path)])) if f.level == "error"]


def test_real_tunableop_results_are_written_back_as_they_were(shared_data):
    paths = list((shared_data / "tuned").glob("tunableop*.csv"))
    assert len(paths) == 2
    for path in paths:
        results = files.read_results(path)
        assert files.as_text(results.validators, results.entries) == path.read_text()
        assert all(entry.shape for entry in results.entries)


def test_aiters_real_moe_lists_are_inputs(shared_data):
    first, *_ = targets_of(str(shared_data / "aiter/gptoss_a16w4_untuned_fmoe.csv"))
    assert first.name == "moe 1x3072x3072 4/128 fp4"
    assert first.spec["aiter_key"].startswith("ActivationType.Swiglu torch.bfloat16")


@pytest.mark.parametrize(
    ("name", "count", "dtypes"),
    [
        ("llama70B_untuned_gemm_bf16.csv", 156, {"bf16"}),
        ("gptoss_bf16_untuned_gemm.csv", 89, {"bf16"}),
        ("a8w8_blockscale_tuned_gemm_qwen3_235b.csv", 128, {"fp8"}),
        ("dsv3_a4w4_blockscale_tuned_gemm.csv", 30, {"fp4"}),
    ],
)
def test_real_aiter_tables(shared_data, name, count, dtypes):
    targets = read_inputs([str(shared_data / "aiter" / name)], InputOptions()).targets
    assert (len(targets), {target.spec["dtype"] for target in targets}) == (count, dtypes)
