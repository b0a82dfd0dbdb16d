"""Installs a stand-in for AITER, or AITER's own source, for a test's processes."""

import json
import os
import shutil
from pathlib import Path

from rocmtune.core.formats.aiter import table
from rocmtune.core.formats.aiter.families import DEVICE_COLUMNS, FAMILIES
from rocmtune.core.kernels.stacks.aiter import fused_moe, quantised

HERE = Path(__file__).parent / "aiter_on_cpu"
SOURCE = os.environ.get("ROCMTUNE_AITER_SOURCE")
SHIPPED_SIZES = {"M": "128", "N": "128", "K": "2880"}
_CELLS = {
    **{"gfx": "gfx950", "cu_num": "256", "B": "2", **SHIPPED_SIZES},
    **dict.fromkeys(("token", "model_dim", "inter_dim", "expert", "topk", "use_g1u1"), "1"),
    **dict.fromkeys(("dtype", "outdtype", "q_dtype_a", "q_dtype_w"), "torch.bfloat16"),
    **{"bias": "True", "scaleAB": "False", "bpreshuffle": "False", "us": "5"},
    **{"act_type": "ActivationType.Silu", "q_type": "QuantType.No", "kernelName": "shipped"},
}
_CK_LIST = """import types
kernels_list = {n: types.SimpleNamespace(name=f"ck_{n}") for n in (6, 7)}
candidate_kernels_dict = candidate_kernels_cktile_dict = kernels_list
"""


def install(kind, root, monkeypatch):
    shutil.copytree(HERE / kind / "aiter", root / "aiter")
    if kind == "from_source":
        (root / "aiter/configs").symlink_to(Path(SOURCE).absolute() / "aiter/configs")
    else:
        for name, text in _stand_ins_files().items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
    search_path = filter(None, [str(root), str(HERE), os.environ.get("PYTHONPATH")])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(search_path))
    monkeypatch.setenv("STAND_IN_AITER", str(root))
    monkeypatch.syspath_prepend(root)


def _stand_ins_files():
    files = {
        f"csrc/{fused_moe.SCRIPT}": (HERE / "stand_in/moe_tuner.py").read_text(),
        "triton/gemm/gfx950-GEMM-A16W16.json": json.dumps({"M_LEQ_64": {"a": 1}, "any": {"a": 2}}),
        "hsa/bf16gemm/bf16gemm_fp32bf16.csv": "knl_name,tileM,tileN,bPreshuffle,splitK,subK,bias\n"
        "_ZN_plain,32,64,0,1,64,1\n_ZN_shuffled,32,64,1,0,64,1\n",
    }
    for family in FAMILIES.values():
        columns = [*DEVICE_COLUMNS, *family.shape, *family.results]
        row = dict.fromkeys(columns, "0") | _CELLS | {"libtype": (*family.libtypes, "")[0]}
        files[f"aiter/configs/{family.stem}.csv"] = table.as_text(columns, [row])
    for each in (*quantised.TABLES.values(), quantised.INT8_ASM):
        files |= {f"csrc/{ck.file}": _CK_LIST for ck in each.ck.values()}
        if each.asm_list:
            files[f"hsa/{each.asm_list}"] = "splitK,bpreshuffle,knl_name\n1,1,_ZN_asm\n"
    return files
