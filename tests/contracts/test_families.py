"""What every kernel family guarantees, and a family that is added from outside the tree."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import outside_family
from support.paths import TESTS
from support.sessions import CPU, amd_environment

from rocmtune.core.api import load_kernels
from rocmtune.core.errors import InputError
from rocmtune.core.estimate.operations import op_of
from rocmtune.core.inputs.kernel_names import targets_named
from rocmtune.core.kernels import registry
from rocmtune.core.measure.buffers import BenchmarkBuffers
from rocmtune.core.measure.contracts import Kernel, Workload, WrongResultError
from rocmtune.core.session.settings import Settings


def every_family():
    table = registry.FamilyTable()
    outside_family.register(table)
    return list(table.values())


FAMILIES = every_family()
NAMEABLE = [family for family in FAMILIES if family.sizes]
SHAPES = [(family, name) for family in FAMILIES for name in family.selftest_shapes.values()]
TOLERANCE_EPS = Settings().tolerance_eps

each_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
each_nameable = pytest.mark.parametrize("family", NAMEABLE, ids=lambda family: family.name)
each_shape = pytest.mark.parametrize(("family", "name"), SHAPES, ids=[name for _, name in SHAPES])


@pytest.fixture(autouse=True)
def plugin(monkeypatch):
    search_path = filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(search_path))
    monkeypatch.setenv("ROCMTUNE_PLUGIN", "support.outside_family")
    registry.families.cache_clear()


def name_of(family, **changes):
    sizes = dict.fromkeys(family.sizes, 16) | changes
    return f"{family.name}:{','.join(f'{size}={value}' for size, value in sizes.items())}"


def workload_of(family, name):
    [target] = targets_named(name)
    return family.workload(target.spec)


@each_family
def test_a_family_can_be_timed_and_its_providers_reach_a_worker(family):
    assert registry.family(family.name).name == family.name
    assert family.workload or family.external_timer
    assert len(family.all_providers) == 1 + len(family.providers), "two providers share a name"
    for name, provider in family.all_providers.items():
        assert pickle.loads(pickle.dumps(provider)).name == name
        assert registry.revisions()[f"{family.name}/{name}"] >= 1


@each_nameable
def test_a_name_gives_a_target_whose_label_and_key_follow_every_size(family):
    [target] = targets_named(name_of(family))
    assert target.family == family.name
    assert family.target(target.spec, target.source) == target
    for size in family.sizes:
        [other] = targets_named(name_of(family, **{size: 32}))
        assert other.spec[size] == 32
        assert other.name != target.name and other.key != target.key


@each_nameable
def test_a_name_with_a_size_missing_or_unknown_is_refused(family):
    with pytest.raises(InputError, match=f"{family.name} needs {family.sizes[0]}"):
        list(targets_named(f"{family.name}:dtype=bf16"))
    with pytest.raises(InputError, match=f"{family.name} has no colour"):
        list(targets_named(name_of(family, colour=1)))


@each_nameable
def test_a_family_with_candidates_is_self_tested(family):
    assert family.selftest_shapes or not family.providers


@each_shape
def test_a_workload_describes_its_own_tensors(family, name):
    [target], workload = targets_named(name), workload_of(family, name)
    assert Workload in type(workload).__mro__
    assert {pickle.loads(pickle.dumps(workload))} == {workload}
    inputs = workload.make_inputs(torch.Generator().manual_seed(0))
    again = workload.make_inputs(torch.Generator().manual_seed(0))
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(inputs, again, strict=True))
    reference = workload.reference(inputs)
    assert (reference.shape, reference.dtype) == (workload.output_shape, torch.float32)
    # Scales and routing tables are small, and need not be counted.
    assert workload.input_bytes == pytest.approx(sum(each.nbytes for each in inputs), rel=0.02)
    assert 0 < workload.read_bytes <= workload.input_bytes
    if target.cost:
        output_bytes = reference.numel() * workload.output_dtype.itemsize
        assert target.cost.bytes == pytest.approx(workload.read_bytes + output_bytes, rel=0.02)


@each_shape
def test_the_check_passes_every_provider_and_fails_a_wrong_result(family, name):
    workload = workload_of(family, name)
    buffers = BenchmarkBuffers(workload, torch.device("cpu"), copies=1, seed=0)
    kernels = [family.baseline.bind(workload, {}, CPU)]
    for provider in family.providers:
        kernels += [provider.bind(workload, p, CPU) for p in provider.space(workload, CPU) or ()]
    assert len(kernels) > 1
    for kernel in kernels:
        buffers.check_alone(kernel, TOLERANCE_EPS)
    halved = Kernel(lambda inputs, out, _: out.copy_(workload.reference(inputs) / 2))
    with pytest.raises(WrongResultError, match="above the tolerance"):
        buffers.check_alone(halved, TOLERANCE_EPS)


@each_shape
def test_an_amd_gpu_has_candidates_whose_binaries_reach_the_compile_pool(family, name):
    workload, environment = workload_of(family, name), amd_environment()
    [target] = targets_named(name)
    spaces = registry.spaces(family.name, target.spec, environment)
    assert spaces
    for provider, space in spaces.items():
        params = next(iter(space))
        assert params in space
        binaries = family.all_providers[provider].binaries(workload, params, environment)
        assert set(pickle.loads(pickle.dumps(binaries))) == set(binaries)


def test_a_family_that_states_no_cost_has_none():
    [target] = targets_named("scale:rows=4,width=8")
    assert (target.name, target.cost) == ("scale 4x8 bf16", None)
    assert op_of(target.family, target.spec) is None


def test_a_family_is_imported_on_first_use_and_none_imports_torch():
    program = """
import sys
from rocmtune.core.kernels import registry
def loaded(*names):
    return [name for name in names if f"rocmtune.core.{name}" in sys.modules]
parts = "kernels.gemm.family", "kernels.moe.family", "backends"
print(loaded(*parts))
registry.family("moe"), registry.sizes("no_such_family")
print(loaded(*parts))
registry.revisions()
import rocmtune.core.measure.probe, rocmtune.core.measure.runner
print(len(loaded(*parts)), "torch" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.splitlines() == ["[]", "['kernels.moe.family']", "3 False"]


def test_a_family_from_outside_the_tree_is_tuned_by_name_and_exported(cli):
    cli.tune("scale:rows=6,width=40,negate=true", "--set", "confirm_rounds=1")
    rows = cli.export("trials")
    assert [(row["provider"], row["state"]) for row in rows] == [
        ("torch", "complete"),
        *[("by_rows", "complete")] * 2,
    ]
    assert {(row["target"], row["rows"], row["attainment"]) for row in rows} == {
        ("scale 6x40 bf16", "6", "")
    }
    cli("pin", cli.session, 2)
    assert list(load_kernels(cli.session)._winners.rows) == [outside_family.Scale(6, 40, True)]


def test_a_family_from_outside_the_tree_is_self_tested(cli, monkeypatch):
    monkeypatch.setenv("ONLY_THE_OUTSIDE_FAMILY", "1")
    cli("doctor", "--device", "cpu", "--selftest", "-o", "report.json")
    [outcome] = json.loads(Path("report.json").read_text())["outcomes"]
    assert (outcome["subject"], outcome["provider"]) == ("scale", "by_rows")
    assert outcome["problem"] is None and outcome["error"] > 0
