import random
import re
from dataclasses import replace

import pytest
from support.interpreted import errors_of
from support.sessions import amd_environment

from rocmtune.core.kernels.gemm.triton_gemv import TritonGemv
from rocmtune.core.kernels.gemm.triton_provider import TritonGemm, tiles_binary
from rocmtune.core.kernels.gemm.triton_space import lds_bytes, triton_space
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.measure.contracts import CandidateError
from rocmtune.core.measure.triton_binary import compile_binary

triton = pytest.importorskip("triton", reason="Triton has no build for this platform")

ARCHITECTURES = ["gfx90a", "gfx942", "gfx950"]
DECODE = Gemm(16, 1280, 8192, "bf16", bias=True)
PREFILL = Gemm(4096, 8192, 3584, "fp16", bias=False)
RAGGED = Gemm(100, 1001, 1003, "bf16", bias=True)


def candidate(**changes):
    usual = {"block_m": 16, "block_n": 32, "block_k": 32, "num_warps": 4, "num_stages": 2}
    return usual | {"split_k": 1, "group_m": 1, "waves_per_eu": 0} | changes


def valid_point(space, seed):
    generator = random.Random(seed)
    return next(p for p in iter(lambda: space.random_point(generator), None) if p in space)


def test_results_are_right_in_the_interpreter():
    cases = [
        [(1, 64, 64, False), candidate()],
        [(1, 1, 1, True), candidate()],
        [(37, 101, 70, True), candidate()],
        [(37, 101, 200, True), candidate(split_k=2)],
        [(16, 40, 288, False), candidate(split_k=4)],  # the last slice is empty
        [(5, 33, 1030, True), candidate(split_k=16)],
        [(90, 100, 32, False), candidate(group_m=4)],  # the last band is short
        [(90, 100, 32, True), candidate(group_m=4, xcd_remap=1)],  # 24 tiles on 8 XCDs
        [(70, 90, 64, False), candidate(group_m=4, xcd_remap=1, split_k=2)],  # 15 tiles
        [(16, 90, 32, False), candidate(xcd_remap=1)],  # fewer tiles than XCDs
    ]
    specs = [("gemm", dict(zip([*"MNK", "bias"], shape, strict=True)), p) for shape, p in cases]
    errors = errors_of(specs)
    assert max(errors) < 2**-11


@pytest.mark.parametrize("gemm", [DECODE, PREFILL, RAGGED], ids=["decode", "prefill", "ragged"])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_it_compiles_to_matrix_instructions_within_the_predicted_lds(arch, gemm):
    environment = amd_environment(arch, triton.__version__)
    space = triton_space(gemm, environment)
    starting_point = next(point for point in space.starting_points if point in space)
    for params in (starting_point, valid_point(space, arch)):
        tiles, *others = map(compile_binary, TritonGemm().binaries(gemm, params, environment))
        assert all(kernel.asm["hsaco"] for kernel in (tiles, *others))
        instruction = re.search(r"v_mfma_f32_(\d+)x", tiles.asm["amdgcn"])
        assert int(instruction[1]) == params["matrix_instr_nonkdim"]
        assert 0 < tiles.metadata.shared <= environment.lds_bytes
        if gemm is not RAGGED:  # Unaligned loads are not pipelined, and need less.
            assert tiles.metadata.shared == pytest.approx(lds_bytes(params, environment), rel=0.1)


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


def test_the_kernel_for_one_row_is_right_in_the_interpreter():
    cases = [
        ("gemm", {"M": 1, "N": n, "K": k, "bias": bias}, {"block_n": rows, "block_k": 512}, "gemv")
        for n, k, bias, rows in [(1, 1, False, 8), (37, 1030, True, 4), (16, 1024, False, 1)]
    ]
    assert max(errors_of(cases)) < 2**-11


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_kernel_for_one_row_compiles_and_is_offered_for_one_row_only(arch):
    environment, gemm = amd_environment(arch, triton.__version__), replace(DECODE, m=1)
    space = TritonGemv().space(gemm, environment)
    [binary] = TritonGemv().binaries(gemm, valid_point(space, arch), environment)
    assert compile_binary(binary).asm["hsaco"]
    assert TritonGemv().space(DECODE, environment) is None
    assert TritonGemv().space(replace(gemm, dtype="int8"), environment) is None


def test_two_rows_of_tiles_can_be_walked_together():
    space = triton_space(Gemm(256, 4096, 4096, "bf16", bias=False), amd_environment())
    assert {point["group_m"] for point in space if point["block_m"] == 128} == {1, 2}


def test_a_binary_from_another_node_is_not_compiled_again(tmp_path, monkeypatch):
    binary = tiles_binary(DECODE, candidate(), amd_environment(triton=triton.__version__))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "there"))
    parcel, code = binary.parcel(), compile_binary(binary).asm["hsaco"]
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "here"))
    parcel.unpack()
    loaded = compile_binary(binary)
    assert loaded.asm["hsaco"] == code
    assert "amdgcn" not in loaded.asm
