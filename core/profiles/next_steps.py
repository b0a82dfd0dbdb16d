"""Gives each row of the queue its target, or says why it has none and what can help instead."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rocmtune.core.backends import plug_in_export
from rocmtune.core.backends.mxfp4_moe.workload import is_gpt_oss
from rocmtune.core.errors import InputError
from rocmtune.core.hardware import roofline
from rocmtune.core.hardware.stacks import MOST_TOKENS_IN_A_GRAPH, SERVING_STACKS
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.gemm.shape import BLOCK_SCALES, FP8_ACTIVATIONS, TENSOR_SCALES
from rocmtune.core.profiles.kernel_roles import AITERS_ADD_AND_NORM
from rocmtune.core.profiles.layer_costs import NO_LENGTHS, size_class
from rocmtune.core.profiles.trace import OpDescription
from rocmtune.core.session.attention_choice import TRITON_BACKENDS
from rocmtune.core.session.records import Params, ProfileRow, Roof, Target
from rocmtune.core.session.settings import BUILT_IN_STACK

_NEAR_THE_ROOF = 0.8
# A kernel takes about 5 µs however little it does.
_SHORT_KERNEL_US = 10
_AITER_MOE = re.compile(r"aiter|fmoe|ck(_tile)?::|_ZN\d+ck|moe_gemm|mfma_moe|flydsl")
# These kernels of MXFP4 experts are written in Triton, and read no row of AITER's `fmoe` table.
_TRITON_MXFP4 = re.compile(r"matmul_ogs|_matmul_[NT]{3}_|_moe_gemm_a(4|8|16)w4")
_AITERS_NORM_OP = re.compile(r"aiter::(add_rmsnorm|rmsnorm2d_fwd_with_add(_ck|_opus)?)$")
_NEEDS_AITERS_KEY = "AITER's key for these experts is not in a trace"
_NO_CANDIDATES = "rocmtune has no other kernel to try for it"
# These are the kernels of each stack's Triton back end for attention.
_TRITON_ATTENTION = {
    "vllm": re.compile("kernel_unified_attention"),
    "sglang": re.compile("_fwd_(grouped_)?kernel(_stage[12])?|_lean_attention_decode_kernel"),
}
_ONLY_IN_A_SERVER = "only a server's own layer runs a prompt that is partly cached, or a mixed step"
_NO_SHAPE = "shape not in the trace"
_NOT_LOADED = "the server loads no tuned kernel for it"
_FOR_A_SERVER = {
    "attention": "try another --attention-backend, or an fp8 KV cache (lossy)",
    "linear attention": "run larger batches, or try the server's other back ends for this layer",
    "moe": "try another MoE back end, such as AITER's, or switch expert parallelism",
    "collective": "try a lower TP with more replicas, or a quantised all-reduce (lossy)",
    "gemm": "try the server with and without AITER, which has other GEMM kernels",
}
_FOR_A_PROGRAM = {
    "attention": "try the other back ends of scaled_dot_product_attention",
    "collective": "overlap it with computation, or send fewer and larger messages",
    "convolution": "let the library search, with torch.backends.cudnn.benchmark = True",
    "gemm": "let PyTorch search the vendor's kernels, with PYTORCH_TUNABLEOP_ENABLED=1",
}
_BY_REASON = {
    _ONLY_IN_A_SERVER: "tune it beside the server, with --stack vllm or --stack sglang",
    _NEEDS_AITERS_KEY: "tune the shapes that `rocmtune profile RUN.toml` finds in the log",
    NO_LENGTHS: "turn on detailed annotations, as `rocmtune profile RUN.toml` does",
}
_SMALL_KINDS = ("norm", "reduction", "elementwise", "moe routing")


@dataclass(frozen=True)
class Tuners:
    """This holds what decides whether a row can be tuned."""

    stack: str = BUILT_IN_STACK
    """The winners are for this stack. A serving one loads only its own kernels."""
    framework: str | None = None
    """This is the server that the trace is from, if it is from one."""
    has_model: bool = False
    listed: Sequence[Target] = ()
    """These come with the trace. A server's log gives AITER's keys, which no trace shows."""

    @property
    def for_a_server(self) -> bool:
        return self.stack in SERVING_STACKS

    def advise(self, row: ProfileRow, about: OpDescription, roof: Roof) -> None:
        """Sets the row's target, or else its reason and its next step."""
        try:
            row.family, row.spec = self._target(row, about)
        except InputError as error:
            row.reason = str(error).partition(";")[0]
            row.next_step = self._next_step(row, roof)

    def _target(self, row: ProfileRow, about: OpDescription) -> tuple[str, Params]:
        """Returns the row's family and spec, or raises InputError with the reason for none."""
        family, spec = about.family, dict(about.spec)
        if about.gemm and about.cost and about.cost.flops:
            family, spec = about.gemm.family, about.gemm.spec
        if about.reason:
            raise InputError(about.reason)
        if family is None or not about.cost:
            is_of_a_layer = row.kind in ("moe", "attention") and self.framework is not None
            if row.kind == "gemm" or (is_of_a_layer and not about.cost):
                raise InputError(_NO_SHAPE)
            raise InputError(_NO_CANDIDATES)
        server = self.stack if self.for_a_server else self.framework
        if family == "moe" and _TRITON_MXFP4.search(row.name):
            if server not in (None, "vllm") or not is_gpt_oss(spec) or "a4w4" in row.name:
                raise InputError(_NO_CANDIDATES)
            # A flag of the server's can ask for fp8 tokens where the checkpoint does not.
            return family, spec | ({"variant": FP8_ACTIVATIONS} if "a8w4" in row.name else {})
        if family == "moe" and _AITER_MOE.search(row.name):
            return family, self._aiter_layer(spec)
        if family == "gemm" and (listed := self._listed_gemm(spec)):
            return family, listed
        is_a_servers = self.for_a_server or self.framework is not None
        if family == "rms_norm" and self.for_a_server:
            family = self._family_of_a_servers_norm(row, spec)
        if family == "attention" and is_a_servers:
            if self.framework is None or server not in _TRITON_ATTENTION:
                raise InputError(_NOT_LOADED)
            if self.for_a_server:
                is_on_triton = _TRITON_ATTENTION[server].fullmatch(row.name)
                return family, spec | ({"backend": TRITON_BACKENDS[server]} if is_on_triton else {})
        if family == "attention" and ("decodes" in spec or spec["M"] not in (1, spec["N"])):
            raise InputError(_ONLY_IN_A_SERVER)
        # The stacks' backends take quantised layers that the built-in kernels do not.
        is_quantised = spec["dtype"] == "fp8" or (spec["dtype"] == "fp4" and family == "gemm")
        has_usual_scales = spec.get("variant") in (None, BLOCK_SCALES, TENSOR_SCALES)
        if not (is_a_servers and is_quantised and has_usual_scales and family in ("gemm", "moe")):
            registry.workload(family, spec)
        return family, spec

    def _family_of_a_servers_norm(self, row: ProfileRow, spec: Params) -> str:
        """Raises InputError unless the plug-in could run our norm in the place of the row's."""
        is_aiters = AITERS_ADD_AND_NORM.search(row.name) or _AITERS_NORM_OP.match(row.op or "")
        if not is_aiters or self.stack not in plug_in_export.STACKS:
            raise InputError(_NOT_LOADED)
        if int(spec["M"]) > MOST_TOKENS_IN_A_GRAPH:
            raise InputError("a tuned norm runs only in graphs, and this step is too large for one")
        return registry.SERVER_NORM

    def _listed_gemm(self, spec: Params) -> Params | None:
        """Returns the listed GEMM that differs at most in its scales, if it is quantised."""
        if spec["dtype"] not in ("fp8", "int8", "fp4"):
            return None
        names = "M", "N", "K", "dtype"
        gemms = (target.spec for target in self.listed if target.family == "gemm")
        return next((each for each in gemms if all(each[n] == spec[n] for n in names)), None)

    def _aiter_layer(self, spec: Params) -> Params:
        """Returns the listed layer whose row AITER looks up for so many tokens."""
        found = [
            listed
            for listed in (target.spec for target in self.listed if target.family == "moe")
            if "aiter_key" in listed
            and size_class(int(listed["M"])) == size_class(int(spec["M"]))
            # A stack can pad the hidden size, and add a shared expert to the routed ones.
            and 1 <= int(listed["K"]) / int(spec["K"]) < 1.25
            and 0 <= int(listed["E"]) - int(spec["E"]) <= 1
        ]
        if len(found) != 1:
            raise InputError(_NEEDS_AITERS_KEY)
        return found[0]

    def _next_step(self, row: ProfileRow, roof: Roof) -> str:
        is_a_server = self.framework is not None or self.has_model
        call_us = row.time_us / max(row.calls, 1)
        found = roofline.attainment(roof, row.cost, call_us)
        if row.reason in _BY_REASON:
            return _BY_REASON[row.reason]
        if found and found.value and found.value >= _NEAR_THE_ROOF:
            return "it is near its roof, so only less work helps, such as a narrower type (lossy)"
        if row.cost is None and row.kind in _FOR_A_SERVER and is_a_server and not self.has_model:
            return "give --model with the server's own model, from which it gets its shape and cost"
        if row.reason == _NO_SHAPE and row.kind == "gemm":
            return "record with shapes, and with the captures of any graphs"
        if advice := (_FOR_A_SERVER if is_a_server else _FOR_A_PROGRAM).get(row.kind):
            return advice
        is_short = call_us / len(row.kernels) < _SHORT_KERNEL_US
        if row.kind in _SMALL_KINDS or is_short:
            how = "the server's compilation and fusion settings" if is_a_server else "torch.compile"
            otherwise = ", or run larger batches" if is_short else ""
            return f"fuse it with its neighbours, through {how}{otherwise}"
        return "tune it as a kernel of your own, from a Python file that defines it"
