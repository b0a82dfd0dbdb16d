from dataclasses import replace

import pytest
from support.sessions import amd_environment

from rocmtune.core.kernels.gemm.triton_provider import tiles_binary
from rocmtune.core.kernels.gemm.triton_space import triton_space
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.measure.contracts import CandidateError

ARCHITECTURES = ["gfx90a", "gfx942", "gfx950"]
PREFILL = Gemm(4096, 8192, 3584, "fp16", bias=False)


def candidate(**changes):
    usual = {"block_m": 16, "block_n": 32, "block_k": 32, "num_warps": 4, "num_stages": 2}
    return usual | {"split_k": 1, "group_m": 1, "waves_per_eu": 0} | changes


def test_a_tile_past_the_lds_is_rejected_by_arithmetic_and_the_compiler_agrees():
    small, large = amd_environment("gfx942"), amd_environment("gfx950")
    params = candidate(block_m=64, block_n=128, block_k=256, matrix_instr_nonkdim=16)
    params |= {"kpack": 1, "xcd_remap": 0}
    assert params in triton_space(PREFILL, large)
    assert params not in triton_space(PREFILL, small)
    with pytest.raises(CandidateError, match="98304 bytes of LDS; gfx942 has 65536"):
        tiles_binary(PREFILL, params, small).build()


def test_one_binary_serves_many_shapes_splits_and_tile_orders():
    binaries = {
        tiles_binary(Gemm(m, n, k, "bf16", bias), candidate(**changes), amd_environment())
        for m, n, k, bias in [(1, 1280, 8192, False), (13, 8192, 3584, True), (64, 256, 512, False)]
        for changes in ({"split_k": 2}, {"split_k": 8, "group_m": 4, "xcd_remap": 1})
    }
    assert len(binaries) == 1


def test_amd_options_are_offered_only_where_they_mean_something():
    nvidia = replace(amd_environment(), kind="cuda", arch="sm_90", xcds=1)
    amd_only = {"waves_per_eu", "matrix_instr_nonkdim", "kpack", "xcd_remap"}
    choices = {a: triton_space(PREFILL, amd_environment(a)).choices for a in ARCHITECTURES}
    assert not amd_only & set(triton_space(PREFILL, nvidia).choices)
    assert all(len(choices["gfx942"][name]) > 1 for name in amd_only)
    assert list(choices["gfx950"]["kpack"]) == [1]
    assert list(choices["gfx90a"]["xcd_remap"]) == [0]


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 128, 2880), (512, 192, 1024), (32768, 57344, 8192)]
)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_shape_has_candidates(arch, shape):
    space = triton_space(Gemm(*shape, "bf16", bias=False), amd_environment(arch))
    assert next(iter(space)) in space


def test_two_rows_of_tiles_can_be_walked_together():
    space = triton_space(Gemm(256, 4096, 4096, "bf16", bias=False), amd_environment())
    assert {point["group_m"] for point in space if point["block_m"] == 128} == {1, 2}
