"""Installs a stand-in for AITER, or AITER's own source, for a test's processes."""

import json
import os
import shutil
from pathlib import Path

from support.aiter_on_cpu.native_kernels import TRITON_MODULES

HERE = Path(__file__).parent / "aiter_on_cpu"
SOURCE = os.environ.get("ROCMTUNE_AITER_SOURCE")
_CK = "kernelId,splitK,us,kernelName,tflops,bw,errRatio", "0,0,5,shipped,0,0,0"
_SIZES = "M,N,K", "128,128,2880"
_TYPE = "q_dtype_w", "torch.int8"
_LIBTYPE = "libtype", "ck"
# The headers are those of the tables that AITER ships; each gets one row.
_TABLES = {
    "bf16_tuned_gemm": [
        _SIZES,
        (
            "bias,dtype,outdtype,scaleAB,bpreshuffle",
            "True,torch.bfloat16,torch.bfloat16,False,False",
        ),
        ("libtype,solidx,splitK,us,kernelName,err_ratio,tflops,bw", "torch,0,0,5,shipped,0,0,0"),
    ],
    "a8w8_tuned_gemm": [_SIZES, _TYPE, _CK],
    "a8w8_bpreshuffle_tuned_gemm": [_SIZES, _TYPE, _LIBTYPE, _CK],
    "a8w8_blockscale_tuned_gemm": [_SIZES, _LIBTYPE, _CK],
    "a8w8_blockscale_bpreshuffle_tuned_gemm": [_SIZES, _LIBTYPE, _CK],
    "a4w4_blockscale_tuned_gemm": [_SIZES, _CK],
    "a8w8_tuned_batched_gemm": [("B", "2"), _SIZES, _CK],
    "bf16_tuned_batched_gemm": [("B", "2"), _SIZES, _CK],
    "tuned_fmoe": [
        ("token,model_dim,inter_dim,expert,topk,act_type", "1,1,1,1,1,ActivationType.Silu"),
        ("dtype,q_dtype_a,q_dtype_w", ",".join(["torch.bfloat16"] * 3)),
        ("q_type,use_g1u1,doweight_stage1,block_m,ksplit", "QuantType.No,1,0,32,0"),
        ("us1,kernelName1,err1,us2,kernelName2,err2,us,run_1stage", "2,a,0%,3,b,0%,5,0"),
    ],
}
_CK_LIST = """import types
kernels_list = {n: types.SimpleNamespace(name=f"ck_{n}") for n in (6, 7)}
candidate_kernels_dict = candidate_kernels_cktile_dict = kernels_list
"""
_CK_FILES = (
    "ck_gemm_a8w8/gemm_a8w8_common.py",
    "ck_gemm_a8w8_bpreshuffle/gemm_a8w8_bpreshuffle_common.py",
    "cktile_gemm_a8w8_bpreshuffle/gemm_a8w8_bpreshuffle_cktile_common.py",
    "ck_gemm_a8w8_blockscale/gemm_a8w8_blockscale_instance.py",
    "ck_gemm_a8w8_blockscale/gemm_a8w8_blockscale_cktile_instance.py",
    "ck_gemm_a8w8_blockscale_bpreshuffle/gemm_a8w8_blockscale_bpreshuffle_common.py",
    "ck_gemm_a4w4_blockscale/gemm_a4w4_blockscale_common.py",
    "ck_batched_gemm_a8w8/batched_gemm_a8w8_common.py",
    "ck_batched_gemm_bf16/batched_gemm_bf16_common.py",
)
_ASM_LIST = "splitK,bpreshuffle,knl_name\n1,1,_ZN_asm\n"
_ASM_FILES = {
    "bf16gemm/bf16gemm_fp32bf16.csv": "knl_name,tileM,tileN,bPreshuffle,splitK,subK,bias\n"
    "_ZN_plain,32,64,0,1,64,1\n_ZN_shuffled,32,64,1,0,64,1\n",
    "fp8gemm_blockscale/fp8gemm_bf16_blockscale.csv": _ASM_LIST,
    "f4gemm/f4gemm_bf16_per1x32Fp4.csv": _ASM_LIST,
    "i8gemm/i8gemm_bf16_perTokenI8.csv": _ASM_LIST,
}
_MODULES = (
    *("gemm_a8w8", "gemm_a8w8_asm", "batched_gemm_a8w8", "batched_gemm_bf16"),
    *(
        f"gemm_a8w8_{kind}{tile}"
        for kind in ("bpreshuffle", "blockscale", "blockscale_bpreshuffle")
        for tile in ("", "_cktile")
    ),
)
_TRITON_MODULE = "from aiter.triton_gemms import *\n"
_EXPERTS_MODULE = """from aiter.triton_experts import gemm_of, usual_tiles
get_kernel_config_triton, moe_gemm_{} = usual_tiles, gemm_of(globals())
"""
_FAMILIES = (
    *(f"gemm_{name}" for name in ("a16w16", "a8w8", "a8w8_per_token_scale")),
    *(f"gemm_{n}{end}" for n in ("a8w8_blockscale", "afp4wfp4") for end in ("", "_preshuffled")),
    *("batched_gemm_a16w16", "batched_gemm_a16wfp4"),
    "batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant",
)
SMALL_TILES = {
    **{"BLOCK_SIZE_M": 8, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1},
    **{"num_warps": 1, "num_stages": 2, "waves_per_eu": 6, "matrix_instr_nonkdim": 16},
    **{"cache_modifier": None, "NUM_KSPLIT": 1},
}
LARGE_TILES = SMALL_TILES | {"BLOCK_SIZE_M": 128, "num_warps": 8}


def install(kind, root, monkeypatch, stack=None):
    """`stack` names a stand-in for vLLM or SGLang to put beside it."""
    shutil.copytree(HERE / kind / "aiter", root / "aiter")
    if stack:
        shutil.copytree(HERE / "stand_in" / stack, root / stack)
    if kind == "from_source":
        (root / "aiter/configs").symlink_to(Path(SOURCE).absolute() / "aiter/configs")
    else:
        for name, text in _stand_ins_files().items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
    search_path = filter(None, [str(root), str(HERE), os.environ.get("PYTHONPATH")])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(search_path))
    monkeypatch.syspath_prepend(root)


def _stand_ins_files():
    tuner = (HERE / "stand_in/moe_tuner.py").read_text()
    files = {"csrc/ck_gemm_moe_2stages_codegen/gemm_moe_tune.py": tuner}
    files |= {f"csrc/{name}": _CK_LIST for name in _CK_FILES}
    files |= {f"aiter/jit/module_{name}.so": '["shipped"]' for name in _MODULES}
    for stem, parts in _TABLES.items():
        lines = zip(("gfx,cu_num", "gfx950,256"), *parts, strict=True)
        files[f"aiter/configs/{stem}.csv"] = "".join(",".join(line) + "\n" for line in lines)
    files["aiter/jit/module_deepgemm_opus.so"] = "[200]"
    files["flydsl/__init__.py"] = ""
    files |= {
        f"csrc/opus_gemm/{p.name}": p.read_text() for p in HERE.glob("stand_in/opus_gemm/*.py")
    }
    for name in TRITON_MODULES:
        files[f"aiter/ops/triton/gemm/{name.replace('.', '/')}.py"] = _TRITON_MODULE
    moe = "aiter/ops/triton/moe"
    files |= {f"{moe}/moe_op_gemm_{n}.py": _EXPERTS_MODULE.format(n) for n in ("a8w4", "a16w4")}
    # vLLM imports some of these by the names that they had before the folder `moe`.
    files[f"{moe}_op_gemm_a8w4.py"] = "from .moe.moe_op_gemm_a8w4 import *\n"
    for name in ("moe/moe_routing/routing", "moe_routing/routing", "moe/quant_moe", "quant_moe"):
        files[f"aiter/ops/triton/{name}.py"] = "from aiter.triton_experts import *\n"
    for gfx in ("gfx942", "gfx950"):
        files |= {f"hsa/{gfx}/{name}": text for name, text in _ASM_FILES.items()}
        folder = f"aiter/ops/triton/configs/{gfx}/triton/gemm"
        for family in [name for name in _FAMILIES if gfx == "gfx950" or "fp4" not in name]:
            buckets = {"M_LEQ_31" if "fp4_pre" in family else "M_LEQ_64": SMALL_TILES}
            files[f"{folder}/{family}/DEFAULT.json"] = json.dumps(buckets | {"any": LARGE_TILES})
        # Having tiles of its own is what makes vLLM give a layer to the Triton kernel.
        own = f"{folder}/gemm_a8w8_blockscale/GEMM-A8W8_BLOCKSCALE-N=384-K=512.json"
        files[own] = json.dumps({"M_LEQ_128": SMALL_TILES, "any": LARGE_TILES})
    return files
