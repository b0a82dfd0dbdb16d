"""Which loops the probe runs on an architecture."""

from rocmtune.core.hardware.architectures import fp8_names
from rocmtune.core.measure.triton_binary import Argument, TritonBinary
from rocmtune.core.session.records import Environment

_MODULE = "rocmtune.core.measure.probe_kernels"
_DEPTHS = {"fp32": 16, "tf32": 64, "bf16": 128, "fp16": 128, "fp8": 256, "int8": 256}


def precisions(environment: Environment) -> dict[str, tuple[str, str]]:
    """The natively supported ones, each with Triton's and torch's name for its type."""
    types = {"bf16": ("bf16", "bfloat16"), "fp16": ("fp16", "float16")}
    capability = int(environment.arch[3:]) if environment.kind == "cuda" else 0
    if fp8 := fp8_names(environment.arch):
        types["fp8"] = fp8
    types["int8"] = "i8", "int8"
    if environment.arch == "gfx942" or capability >= 80:
        types["tf32"] = "fp32", "float32"
    # NVIDIA's matrix cores have no plain fp32, so the table stands in for it.
    return types | ({"fp32": ("fp32", "float32")} if environment.kind == "rocm" else {})


def matrix_loops(precision: str, environment: Environment) -> list[TritonBinary]:
    """The fastest of these gives the roof."""
    depth = _DEPTHS[precision]
    if environment.kind == "rocm":
        # Shallow enough that both tiles stay in registers; once with each size of instruction.
        depth = max(16, depth // 4)
        variants = [(128, 128, {"num_warps": 4, "matrix_instr_nonkdim": size}) for size in (16, 32)]
    else:
        variants = [(128, 256, {"num_warps": 8}), (128, 128, {"num_warps": 4})]
    operand = f"*{precisions(environment)[precision][0]}"
    return [
        TritonBinary(
            _MODULE,
            "matrix_loop",
            environment.arch,
            environment.lds_bytes,
            arguments=(
                Argument("a_ptr", operand, multiple_of_16=True),
                Argument("b_ptr", operand, multiple_of_16=True),
                Argument(
                    "out_ptr", "*i32" if precision == "int8" else "*fp32", multiple_of_16=True
                ),
                Argument("steps", "i32"),
            ),
            constants=(
                ("BLOCK_M", block_m),
                ("BLOCK_N", block_n),
                ("BLOCK_K", depth),
                ("TF32", precision == "tf32"),
            ),
            options=tuple(options.items()),
        )
        for block_m, block_n, options in variants
    ]


def read_streams(environment: Environment) -> list[TritonBinary]:
    return [
        TritonBinary(
            _MODULE,
            "read_stream",
            environment.arch,
            environment.lds_bytes,
            arguments=(
                Argument("in_ptr", "*fp32", multiple_of_16=True),
                Argument("out_ptr", "*fp32", multiple_of_16=True),
            ),
            constants=(("BLOCK", block), ("BLOCKS", blocks)),
            options=(("num_warps", warps),),
        )
        for block, blocks, warps in ((2048, 4, 4), (4096, 8, 8))
    ]
