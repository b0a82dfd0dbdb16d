"""Our Triton kernels, compiled for AMD GPUs or run in Triton's interpreter."""

import random
import re
from dataclasses import replace

import pytest
from support.interpreted import errors_of
from support.sessions import amd_environment

from rocmtune.core.kernels.gemm.triton_provider import TritonGemm, TritonGemv, tiles_binary
from rocmtune.core.kernels.gemm.triton_space import lds_bytes, triton_space
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.measure import probe
from rocmtune.core.measure.triton_binary import compile_binary

triton = pytest.importorskip("triton", reason="Triton has no build for this platform")
ARCHITECTURES = ["gfx90a", "gfx942", "gfx950"]
DECODE = Gemm(16, 1280, 8192, "bf16", bias=True)


def valid_point(space, seed):
    generator = random.Random(seed)
    return next(p for p in iter(lambda: space.random_point(generator), None) if p in space)


PREFILL = Gemm(4096, 8192, 3584, "fp16", bias=False)
RAGGED = Gemm(100, 1001, 1003, "bf16", bias=True)


def candidate(**changes):
    usual = {"block_m": 16, "block_n": 32, "block_k": 32, "num_warps": 4, "num_stages": 2}
    return usual | {"split_k": 1, "group_m": 1, "waves_per_eu": 0} | changes


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])
def test_the_probes_loops_hold_nothing_but_native_matrix_instructions(arch):
    pytest.importorskip("triton")
    environment = amd_environment(arch)
    marks = {
        "bf16": "bf16",
        "fp16": "[0-9_]f16",
        "fp8": "fp8|f8f6f4",
        "int8": "i8",
        "tf32": "xf32",
        "fp32": r"x\d_?f32",
    }
    assert ("fp8" in probe.precisions(environment)) == (arch != "gfx90a")
    for precision in probe.precisions(environment):
        for binary in probe.matrix_loops(precision, environment):
            blocks = re.split(r"\n\.LBB", compile_binary(binary).asm["amdgcn"])
            loop = max(blocks, key=lambda block: block.count("v_mfma")).partition("s_cbranch")[0]
            instructions = set(re.findall(r"\b(?:v|ds|global|buffer|scratch)_\w+", loop))
            assert len(instructions) == 1
            assert re.search(f"^v_mfma.*({marks[precision]})", instructions.pop())
    assert all(compile_binary(binary).asm["hsaco"] for binary in probe.read_streams(environment))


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


def test_a_binary_from_another_node_is_not_compiled_again(tmp_path, monkeypatch):
    binary = tiles_binary(DECODE, candidate(), amd_environment(triton=triton.__version__))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "there"))
    artifact, code = binary.artifact(), compile_binary(binary).asm["hsaco"]
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "here"))
    artifact.unpack()
    loaded = compile_binary(binary)
    assert loaded.asm["hsaco"] == code
    assert "amdgcn" not in loaded.asm
