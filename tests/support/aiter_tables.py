"""Builders of AITER's tuned tables, and of the log lines that name a missing row."""

from pathlib import Path

from support.commands import rows_of

from rocmtune.core.backends.aiter.tables import sources, table_merge


def merged(*names):
    return rows_of(table_merge.merge(sources.read_tables(names)).text)


BF16 = (
    "gfx,cu_num,M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle,libtype,solidx,splitK,us,kernelName"
)
BLOCKSCALE = "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName"
TYPES = "torch.bfloat16,torch.bfloat16"


def bf16(m, us, solution=1, device="gfx942,304", libtype="hipblaslt"):
    return f"{device},{m},64,128,False,{TYPES},False,False,{libtype},{solution},0,{us},"


def moe(token, act="Silu"):
    return f"{token},64,32,8,2,ActivationType.{act},{TYPES},torch.bfloat16,QuantType.No,1,0"


def written(name, *lines):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("\n".join(lines) + "\n")
    return name


def miss(head, file):
    tail = f"not found tuned config in {file}, will use default config!"
    return f"(Worker pid=1) [aiter] shape is {head}, {tail}"


PRESHUFFLED = "gfx,cu_num,M,N,K,q_dtype_w,libtype,kernelId,splitK,us,kernelName,errRatio"


def preshuffled(name, us, error, m=128):
    return f"gfx942,304,{m},128,5120,torch.int8,ck,3,0,{us},a8w8_bpreshuffle_{name},{error}"
