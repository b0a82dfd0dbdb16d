"""Installs a stand-in for AITER, or AITER's own source, for a test's processes."""

import json
import os
import shutil
from pathlib import Path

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
    tiles = json.dumps({"M_LEQ_64": {"a": 1}, "any": {"a": 2}})
    for gfx in ("gfx942", "gfx950"):
        files |= {f"hsa/{gfx}/{name}": text for name, text in _ASM_FILES.items()}
        for family in ("gemm_a16w16", "gemm_a8w8_blockscale"):
            files[f"aiter/ops/triton/configs/{gfx}/triton/gemm/{family}/DEFAULT.json"] = tiles
    return files
