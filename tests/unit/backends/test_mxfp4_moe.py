"""Which experts go to `_matmul_ogs`, which tiles each layout allows, and where a winner holds."""

import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.backend_sessions import session_of
from support.sessions import amd_environment

from rocmtune.core.backends import registry, stack_exports
from rocmtune.core.backends.mxfp4_moe.space import space_of
from rocmtune.core.backends.mxfp4_moe.workload import Mxfp4Moe

GPT_OSS = {"M": 32, "N": 2880, "K": 2880, "E": 32, "topk": 4, "dtype": "fp4"}
HOPPER = dataclasses.replace(amd_environment(), kind="cuda", arch="sm_90", lds_bytes=232_448)
TODAY = {"block_m": 16, "block_n": 256, "block_k": 128, "num_warps": 8, "num_stages": 2}


@pytest.mark.parametrize(
    ("change", "is_taken"),
    [
        ({}, True),
        ({"N": 360}, True),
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
    monkeypatch.setattr("rocmtune.core.backends.mxfp4_moe.workload._LIMIT", 1e9)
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
