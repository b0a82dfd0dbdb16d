"""Which experts go to this backend, which tiles each layout allows, and where a winner holds."""

import dataclasses
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.backend_sessions import session_of
from support.sessions import amd_environment

from rocmtune.core.backends import registry, stack_exports
from rocmtune.core.backends.mxfp4_moe.providers import AITER_TILES, TILES
from rocmtune.core.backends.mxfp4_moe.space import space_of
from rocmtune.core.backends.mxfp4_moe.workload import Mxfp4Moe
from rocmtune.core.engine import selftest
from rocmtune.core.errors import InputError
from rocmtune.core.inputs.kernel_names import targets_named

GPT_OSS = {"M": 32, "N": 2880, "K": 2880, "E": 32, "topk": 4, "dtype": "fp4"}
HOPPER = dataclasses.replace(amd_environment(), kind="cuda", arch="sm_90", lds_bytes=232_448)
TODAY = {"block_m": 16, "block_n": 256, "block_k": 128, "num_warps": 8, "num_stages": 2}


@pytest.mark.parametrize(
    ("change", "is_taken"),
    [
        ({}, True),
        ({"N": 360}, True),
        ({"variant": "fp8 activations"}, True),
        ({"K": 7168}, False),
        ({"dtype": "bf16"}, False),
        ({"variant": "NVFP4 scales"}, False),
        ({"aiter_key": "from a log"}, False),
    ],
)
def test_only_gpt_osss_experts_are_taken_from_the_other_backends(change, is_taken):
    first = next(
        each for each in reversed(registry.backends().values()) if each.serves("moe", "vllm")
    )
    assert first.name == "mxfp4_moe"
    assert first.applies(SimpleNamespace(target=SimpleNamespace(spec=GPT_OSS | change))) == is_taken


@pytest.mark.parametrize(
    ("environment", "layout", "sizes", "allowed"),
    [
        (HOPPER, "HopperMXScaleLayout", (2880, 2880), ({256}, {64, 128}, {8})),
        (HOPPER, "HopperMXScaleLayout", (768, 512), ({256, 512}, {64, 128, 256}, {8})),
        (
            amd_environment("gfx950"),
            "CDNA4MXScaleLayout",
            (768, 3072),
            ({32, 64, 128, 256, 512}, {256}, {2, 4, 8}),
        ),
    ],
)
def test_no_tile_reads_past_swizzled_scales(environment, layout, sizes, allowed):
    layer = dict(zip("NK", sizes, strict=True)) | {"layout": layout}
    today = json.dumps({"layer": layer, "tiles": TODAY | {"w_cache_modifier": ""}})
    space = space_of(Mxfp4Moe.from_spec(GPT_OSS | {"today": today}), environment)
    points = list(space)
    assert tuple({p[n] for p in points} for n in ("block_n", "block_k", "num_warps")) == allowed
    assert all(each in space for each in space.starting_points)


def test_the_test_data_needs_the_biases_and_the_clamp(monkeypatch):
    moe = Mxfp4Moe.from_spec(GPT_OSS | {"M": 8, "N": 64, "K": 128, "E": 4})
    inputs = moe.make_inputs(torch.Generator().manual_seed(0))
    right = moe.reference(inputs)
    wrong = [moe.reference([*inputs[:i], 0 * inputs[i], *inputs[i + 1 :]]) for i in (7, 8)]
    monkeypatch.setattr("rocmtune.core.backends.mxfp4_moe.workload.LIMIT", 1e9)
    for result in (*wrong, moe.reference(inputs)):
        assert (result - right).norm() > 0.1 * right.norm()


def test_a_winner_holds_up_to_a_nearer_count_and_replaces_the_earlier_entry_for_its_own():
    def exported(name, *outcomes):
        found = {"facts": {"layer": {"N": 64}}}
        cases = [(m, {"from": name}, outcome, found) for m, outcome in outcomes]
        session = session_of("mxfp4_moe", "matmul_ogs", *cases, name=name).session
        (export := stack_exports.export_of(session, "mxfp4-moe", Path("out"))).write_files()
        entries = json.loads(Path("out/plug-in/mxfp4_moe.json").read_text())["entries"]
        held = [(e["fewest_tokens"], e["most_tokens"], e["tiles"]["from"]) for e in entries]
        return held, [counts() for counts in export.nearby_counts.values()]

    held, checked = exported("a", (32, "faster"), (48, "tie"), (512, "faster"))
    assert held == [(22, 40, "a"), (342, 768, "a")] and checked == [[22, 40], [342, 768]]
    held, _ = exported("b", (8, "faster"), (400, "tie"))
    assert held == [(6, 12, "b"), (22, 40, "a")]


def test_a_name_can_give_fp4_experts_fp8_tokens():
    name = "moe:M=32,N=2880,K=2880,E=32,topk=4,activations=bf16,fp8"
    specs = [target.spec for target in targets_named(f"{name},dtype=fp4")]
    assert specs == [GPT_OSS, GPT_OSS | {"variant": "fp8 activations"}]
    with pytest.raises(InputError, match="only dtype=fp4 has a choice of activations"):
        list(targets_named(name))


def on_aiter(layout, n, **second):
    tiles = TODAY | {"block_k": 256, "group_m": 4, "xcd_swizzle": 8, "w_cache_modifier": ".cg"}
    tiles |= {"waves_per_eu": 0, "matrix_instr_nonkdim": 16, "kpack": 1}
    both = {f"w{i}_{k}": v for i, own in ((1, {}), (2, second)) for k, v in (tiles | own).items()}
    today = json.dumps({"layer": {"N": n, "K": 3072, "layout": layout}, "tiles": both})
    return Mxfp4Moe.from_spec(GPT_OSS | {"kernel": "moe_gemm_a8w4", "today": today})


def test_on_aiter_each_gemm_has_the_tiles_that_its_own_scales_allow():
    moe, environment = on_aiter("CDNA4MXScaleLayout", 768), amd_environment("gfx950")
    space = AITER_TILES.space(moe, environment)
    assert [list(space.choices[n]) for n in ("block_m", "w1_block_k", "w2_block_k")] == [
        *([16], [256, 512], [256])
    ]
    assert all(each in space for each in space.starting_points)
    too_large = {"w1_block_n": 512, "w1_block_k": 512, "w1_num_stages": 3}
    assert space.starting_points[0] | too_large not in space
    assert TILES.space(moe, environment) is None
    assert AITER_TILES.space(Mxfp4Moe.from_spec(GPT_OSS), environment) is None


def test_on_aiter_a_gemm_can_keep_todays_tiles_whatever_they_are():
    moe = on_aiter("StridedLayout", 512, block_k=64, block_n=32)
    space = AITER_TILES.space(moe, amd_environment("gfx950"))
    today = space.starting_points[0]
    assert (today["w1_block_k"], today["w2_block_k"], today["w2_block_n"]) == (256, 64, 32)
    assert today | {"w1_block_n": 64} in space and today | {"w2_num_stages": 3} not in space


def test_on_aiter_a_winner_holds_only_where_the_routing_makes_tiles_of_its_height():
    found = {"facts": {"layer": {"E": 32, "topk": 4, "kernel": "moe_gemm_a8w4"}}}
    cases = [(m, {"block_m": 16}, "faster", found) for m in (128, 160)]
    session = session_of("mxfp4_moe", "moe_gemm", *cases).session
    stack_exports.export_of(session, "mxfp4-moe", Path("out")).write_files()
    entries = json.loads(Path("out/plug-in/mxfp4_moe.json").read_text())["entries"]
    # From 136 tokens on, an expert gets more than 16 on average.
    assert [(e["fewest_tokens"], e["most_tokens"]) for e in entries] == [(86, 135), (136, 240)]


@pytest.mark.parametrize(
    ("arch", "offered"),
    [("gfx950", ["vLLM moe_gemm_a8w4"]), ("gfx942", ["vLLM moe_gemm_a16w4"]), ("gfx90a", [])],
)
def test_the_self_test_switches_aiter_on_for_the_kernel_that_vllm_then_picks(
    arch, offered, monkeypatch
):
    monkeypatch.setattr("rocmtune.core.hardware.stacks.is_installed", lambda _: True)
    environment = dataclasses.replace(amd_environment(arch), toolchain={"triton": "3.6.0"})
    monkeypatch.setattr(selftest, "providers_in", registry.backend("mxfp4_moe").availability)
    session, tested = session_of("mxfp4_moe", "moe_gemm").session, {}

    def note(rows, device, folder):
        tested[folder] = [row.subject for row in rows], os.environ["VLLM_ROCM_USE_AITER"]
        return session, []

    monkeypatch.setattr(selftest, "_test", note)
    selftest.self_test(environment, "0", "vllm", Path())
    with_aiter = [([subject], "1") for subject in offered]
    assert list(tested.values()) == [(["vLLM MXFP4 moe"], "0"), *with_aiter]
