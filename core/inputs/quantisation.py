"""This module finds each layer's type and scales in a checkpoint's `quantization_config`.

Every quantiser writes this differently. Each is turned into the same thing here: a list of layers
that are left alone, rules for particular layers, and a scheme for the rest.
"""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rocmtune.core.kernels.gemm.shape import BLOCK_SCALES, FP8_ACTIVATIONS, TENSOR_SCALES

# A target with one of these traits is listed, and refused by name when it is to be tuned.
WEIGHTS_ONLY = "16-bit activations"
NVFP4_SCALES = "NVFP4 scales"
MX_SCALES = "MX scales"

_SKIP_LISTS = (
    *("ignore", "ignored_layers", "exclude", "exclude_modules", "modules_to_not_convert"),
    *("llm_int8_skip_modules", "skip_modules"),
)
# A multimodal checkpoint puts its language model under one of these, and vLLM maps between them.
_LAYER_PREFIXES = (
    *("model", "model.language_model", "language_model.model", "language_model"),
    "backbone",
)
_LAYER_NUMBER = re.compile(r"(?:^|\.)layers\.([0-9]{1,9})\.")
_LATER_EXPERT = re.compile(r"\.experts\.[1-9][0-9]*(\.|$)")

Matching = Literal["exact", "parts", "substring"]
"""A plain name in a config is compared with a module's in one of these ways.

It must equal the whole, or any run of its dotted parts, or, as vLLM has it for AWQ and ModelOpt,
any of its text.
"""


class QuantisationError(Exception):
    """The config's field `name` cannot be read, for the reason in the message."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(cause)
        self.name = name


@dataclass(frozen=True)
class Scheme:
    """A scheme is the type of a layer's weights, with the kind of their scales."""

    dtype: str
    variant: str = ""
    """This is as in a GEMM target. For fp8 and int8, an empty one means a scale for each row."""


@dataclass(frozen=True)
class Module:
    """A module is a layer as a server runs it, with the names that a checkpoint may have for it."""

    names: tuple[str, ...]
    """These are its names within a decoder layer, such as `self_attn.qkv_proj`."""
    shards: tuple[str, ...] = ()
    """The server fuses these layers of the checkpoint into this one."""
    kind: Literal["linear", "experts", "head", "unquantised"] = "linear"


@dataclass(frozen=True)
class _Rule:
    order: int
    pattern: str
    scheme: Scheme | None
    regex: re.Pattern[str] | None


class _Rules:
    """The rules are patterns of module names, each with a scheme. The first that matches counts.

    A checkpoint can list every layer of every expert, so plain names are indexed by their layer.
    """

    def __init__(
        self, pairs: Iterable[tuple[str, Scheme | None]] = (), matching: Matching = "parts"
    ) -> None:
        self._matching = matching
        self._by_layer: dict[int | None, list[_Rule]] = defaultdict(list)
        for order, (pattern, scheme) in enumerate(pairs):
            is_regex = pattern.startswith("re:")
            if not pattern or (not is_regex and _LATER_EXPERT.search(pattern)):
                continue  # Experts run in one kernel, so the first stands for all.
            number = None if is_regex else _LAYER_NUMBER.search(pattern)
            rule = _Rule(order, pattern, scheme, _regex_of(pattern))
            self._by_layer[int(number[1]) if number else None].append(rule)

    def find(self, module: Module, layer: int | None) -> _Rule | None:
        """Returns the rule for the fused name, or else the one that all of its shards have."""
        whole = self._first(module.names, layer, is_fused=bool(module.shards))
        if whole or not module.shards:
            return whole
        found = [self._first([shard], layer, is_fused=False) for shard in module.shards]
        if len({(rule is None, rule and rule.scheme) for rule in found}) > 1:
            raise QuantisationError(
                "quantization_config",
                f"in layer {layer}, {', '.join(module.shards)} are not quantised alike, "
                "and vLLM runs them as one GEMM",
            )
        return found[0]

    def _first(self, names: Sequence[str], layer: int | None, *, is_fused: bool) -> _Rule | None:
        if layer is None:
            full_names = [f"{prefix}{n}" for prefix in ("", "language_model.") for n in names]
        else:
            full_names = [f"{p}.layers.{layer}.{n}" for p in _LAYER_PREFIXES for n in names]
        rules = [*self._by_layer.get(layer, ()), *self._by_layer.get(None, ())]
        found = (r for r in rules if any(self._matches(r, n, is_fused) for n in full_names))
        return min(found, key=lambda rule: rule.order, default=None)

    def _matches(self, rule: _Rule, name: str, is_fused: bool) -> bool:
        if rule.regex:
            return rule.regex.match(name) is not None
        if self._matching == "exact":
            return rule.pattern == name
        if f".{rule.pattern.strip('.')}." in f".{name}.":
            return True
        # `mlp.gate` names the router, although `mlp.gate_up_proj` and `mlp.gate_proj` contain it.
        is_the_router = rule.pattern.endswith("gate")
        is_by_text = self._matching == "substring" and not is_fused and not is_the_router
        return is_by_text and rule.pattern in name


def _regex_of(pattern: str) -> re.Pattern[str] | None:
    """Returns a pattern's regex, or None for a plain name. A wildcard covers submodules too."""
    if pattern.startswith("re:"):
        try:
            return re.compile(pattern.removeprefix("re:"))
        except (re.error, RecursionError, OverflowError) as error:
            cause = f"{pattern[:80]!r} is not a valid regular expression: {error}"
            raise QuantisationError("quantization_config", cause) from None
    if not any(mark in pattern for mark in "*?["):
        return None
    return re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}")


@dataclass
class Quantisation:
    """A quantisation gives each layer its scheme. The default one quantises nothing."""

    linear: Scheme | None = None
    experts: Scheme | None = None
    head: Scheme | None = None
    rules: _Rules = field(default_factory=_Rules)
    skipped: _Rules = field(default_factory=_Rules)

    def scheme_of(self, module: Module, layer: int | None) -> Scheme | None:
        """Returns the module's scheme, or None if it is not quantised. The LM head has no layer."""
        if module.kind == "unquantised" or self.skipped.find(module, layer):
            return None
        if rule := self.rules.find(module, layer):
            return rule.scheme
        return {"linear": self.linear, "experts": self.experts, "head": self.head}[module.kind]


def read_quantisation(config: object) -> Quantisation:
    """Reads a `quantization_config`, and raises QuantisationError rather than guess at one."""
    if not config:
        return Quantisation()
    if not isinstance(config, dict):
        raise QuantisationError("quantization_config", "quantization_config is not an object")
    try:
        # ModelOpt's own file has everything one level down.
        fields = config | (config.get("quantization") or {})
        method = _method_of(fields)
        if method not in _READERS:
            raise QuantisationError(
                "quant_method",
                f"the quantisation method {method!r} is not known (these are: "
                f"{', '.join(sorted(_READERS))}); give the type with --dtype or --weights",
            )
        read, matching = _READERS[method]
        found = read(fields)
        # Where ModelOpt has narrowed only the experts of an fp8 checkpoint, its list of what it
        # left alone names layers that are still in fp8.
        lists = () if method == "fp8" and fields.get("moe_quant_algo") else _SKIP_LISTS
        names = (name for key in lists for name in _strings(fields.get(key)))
        found.skipped = _Rules(((name, None) for name in names), matching)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"its quantization_config is not as quantisers write it ({error!r})"
        raise QuantisationError("quantization_config", cause) from None
    return found


def _method_of(fields: dict[str, Any]) -> str:
    method = str(fields.get("quant_method") or "").lower()
    if method.startswith("modelopt") or (not method and "quant_algo" in fields):
        return "modelopt"
    if method:
        name = method.replace("_", "-")
        return next((family for family in ("awq", "gptq", "mxfp4") if family in name), name)
    # Side files, and configs from before the field existed, are told by their keys.
    methods = {"config_groups": "compressed-tensors", "w_bit": "awq", "bits": "gptq"}
    methods |= {"load_in_4bit": "bitsandbytes", "load_in_8bit": "bitsandbytes"}
    return next((name for key, name in methods.items() if key in fields), "")


def _strings(value: object) -> Iterator[str]:
    """Yields the names in a list of modules, which GPTQ nests."""
    if isinstance(value, list):
        for each in value:
            yield from _strings(each)
    elif isinstance(value, str):
        yield value
    elif value is not None:
        raise TypeError(f"{value!r:.40} is not the name of a module")


def _everywhere(scheme: Scheme | None) -> Quantisation:
    return Quantisation(linear=scheme, experts=scheme)


def _scheme(kind: str, bits: object, variant: str = "") -> Scheme | None:
    if bits in (16, 32):
        return None
    if bits not in (4, 8):
        raise QuantisationError(
            "quantization_config",
            f"it has {kind}{bits} weights, and only 4-bit and 8-bit ones are known; "
            "give a type with --dtype or --weights",
        )
    # int4 weights never have activations to match, so that goes without saying.
    return Scheme(f"{kind}{bits}", "" if (kind, bits) == ("int", 4) else variant)


def _blocks(size: Sequence[int]) -> str:
    rows, columns = size
    return BLOCK_SCALES if (rows, columns) == (128, 128) else f"{rows:d}x{columns:d} scales"


def _variant(
    kind: str, bits: object, weights: str, activations: str | None, size: Sequence[int]
) -> str:
    """Returns the variant, given what shares a scale: a tensor, a channel, a group or a block."""
    if bits == 4 and size[-1] == 16:
        traits = [NVFP4_SCALES]
    elif bits == 4:
        # Four bits are too few for a whole tensor to share a scale, so such tokens are in fp8.
        traits = [FP8_ACTIVATIONS] if (weights, activations) == ("group", "tensor") else []
    elif weights in ("block", "group"):
        traits = [MX_SCALES if tuple(size) == (1, 32) and kind == "fp" else _blocks(size)]
    else:
        # vLLM takes its per-tensor kernels only if both sides have a single scale.
        is_per_tensor = kind == "fp" and weights == activations == "tensor"
        traits = [TENSOR_SCALES] if is_per_tensor else []
    return " and ".join(traits if activations else [*traits, WEIGHTS_ONLY])


def _fp8(fields: dict[str, Any]) -> Quantisation:
    size = fields.get("weight_block_size")
    found = _everywhere(Scheme("fp8", _blocks(size) if size else TENSOR_SCALES))
    if "fp4" in str(fields.get("store_dtype") or fields.get("expert_dtype")):
        found.experts = Scheme("fp4")
    if algorithm := fields.get("moe_quant_algo"):
        found.experts = _MODELOPT_SCHEMES[algorithm]
    return found


def _integers(fields: dict[str, Any]) -> Quantisation:
    """Reads the configs of AWQ, GPTQ and AutoRound."""

    def scheme_in(own: dict[str, Any]) -> Scheme | None:
        return _scheme(
            "int", own.get("bits") or fields.get("bits") or fields["w_bit"], WEIGHTS_ONLY
        )

    pairs: list[tuple[str, Scheme | None]] = [
        (f"re:{pattern[2:]}", None)
        if pattern.startswith("-:")
        else (f"re:{pattern.removeprefix('+:')}", scheme_in(own or {}))
        for pattern, own in (fields.get("dynamic") or {}).items()
    ]
    for name, own in (fields.get("extra_config") or {}).items():
        is_regex = any(mark in name for mark in "*\\^$(")
        pairs.append((f"re:.*(?:{name})" if is_regex else name, scheme_in(own)))
    usual = scheme_in({})
    listed = list(_strings(fields.get("modules_in_block_to_quantize")))
    found = _everywhere(None if listed else usual)
    found.rules = _Rules([*pairs, *((name, usual) for name in listed)])
    found.head = usual if fields.get("lm_head") else None
    return found


def _bitsandbytes(fields: dict[str, Any]) -> Quantisation:
    # Its 4-bit types are tables of 16 values, which no fp4 kernel runs.
    is_4_bit = fields.get("load_in_4bit") or fields.get("_load_in_4bit")
    return _everywhere(Scheme("int4" if is_4_bit else "int8"))


def _compressed_tensors(fields: dict[str, Any]) -> Quantisation:
    found, pairs = Quantisation(), []
    for group in (fields.get("config_groups") or {}).values():
        scheme = _scheme_of_group(group)
        for target in _strings(group.get("targets", ["Linear"])):
            # A target is a module's name, or its class's.
            if target == "Linear":
                found.linear, found.experts = scheme, found.experts or scheme
            elif re.fullmatch(r"\w*(MoE|Experts)", target):
                found.experts = scheme
            else:
                pairs.append((target, scheme))
    found.rules = _Rules(pairs, "exact")
    return found


def _scheme_of_group(group: dict[str, Any]) -> Scheme | None:
    if not (weights := group.get("weights")):
        return None
    kind, bits = {"float": "fp", "int": "int"}[weights.get("type", "int")], weights["num_bits"]
    size = weights.get("block_structure") or (1, weights.get("group_size") or 0)
    if isinstance(size, str):
        size = [int(side) for side in size.split("x")]
    implied = "block" if weights.get("block_structure") else "group" if size[1] > 0 else "tensor"
    strategy = weights.get("strategy") or implied
    inputs = group.get("input_activations", {})
    activations = None if inputs is None else inputs.get("strategy") or strategy
    return _scheme(kind, bits, _variant(kind, bits, strategy, activations, size))


_MODELOPT_SCHEMES = {
    "FP8": Scheme("fp8", TENSOR_SCALES),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8"),
    "FP8_PB_WO": Scheme("fp8", BLOCK_SCALES),
    "FP8_BLOCK_SCALES": Scheme("fp8", BLOCK_SCALES),
    "W8A16_FP8": Scheme("fp8", WEIGHTS_ONLY),
    "MXFP8": Scheme("fp8", MX_SCALES),
    "MXFP4": Scheme("fp4"),
    "NVFP4": Scheme("fp4", NVFP4_SCALES),
    "NVFP4_AWQ": Scheme("fp4", NVFP4_SCALES),
    "W4A16_NVFP4": Scheme("fp4", f"{NVFP4_SCALES} and {WEIGHTS_ONLY}"),
    "W4A16_AWQ": Scheme("int4"),
    "W4A8_AWQ": Scheme("int4"),
    "W8A8_SQ_PER_CHANNEL": Scheme("int8"),
    "INT8_PB_WO": Scheme("int8", WEIGHTS_ONLY),
}


def _modelopt(fields: dict[str, Any]) -> Quantisation:
    def scheme_named(algorithm: object) -> Scheme:
        if str(algorithm).upper() not in _MODELOPT_SCHEMES:
            raise QuantisationError(
                "quant_algo",
                f"ModelOpt's {algorithm!r} is not known; give a type with --dtype or --weights",
            )
        return _MODELOPT_SCHEMES[str(algorithm).upper()]

    if layers := fields.get("quantized_layers"):
        pairs = [(name, scheme_named(own["quant_algo"])) for name, own in layers.items()]
        return Quantisation(rules=_Rules(pairs))
    algorithm = fields.get("quant_algo")
    if algorithm in (None, "MIXED_PRECISION") and fields.get("config_groups"):
        return _compressed_tensors(fields)
    # With no algorithm, only the KV cache is quantised.
    return _everywhere(scheme_named(algorithm) if algorithm else None)


def _quark(fields: dict[str, Any]) -> Quantisation:
    by_class = fields.get("layer_type_quant_config") or {}
    found = _everywhere(_quark_scheme(by_class.get("Linear") or fields["global_quant_config"]))
    by_name = fields.get("layer_quant_config") or {}
    found.rules = _Rules((name, _quark_scheme(own)) for name, own in by_name.items())
    return found


def _quark_scheme(layer: dict[str, Any]) -> Scheme | None:
    def narrowest(stages: Any) -> Any:
        """Returns the last stage that quantises the values themselves.

        Quantisation in two stages is a list. The second quantises either the weights' scales, or
        the weights again.
        """
        if not isinstance(stages, list):
            return stages
        return [stage for stage in stages if not stage.get("is_scale_quant")][-1]

    weights, inputs = narrowest(layer.get("weight")), narrowest(layer.get("input_tensors", {}))
    if not weights or "float" in weights["dtype"]:
        return None
    if (match := re.match(r"(?:mx)?u?(fp|int)(\d+)", weights["dtype"])) is None:
        raise ValueError(f"the type {weights['dtype']}")
    kind, bits = match[1], int(match[2])
    strategy = str(weights.get("qscheme")).removeprefix("per_")
    usual_size = (128, 128) if strategy == "block" else (1, weights.get("group_size") or 0)
    size = weights.get("block_size") or usual_size
    activations = None if inputs is None else inputs.get("qscheme", strategy).removeprefix("per_")
    return _scheme(kind, bits, _variant(kind, bits, strategy, activations, size))


_READERS: dict[str, tuple[Callable[[dict[str, Any]], Quantisation], Matching]] = {
    "fp8": (_fp8, "parts"),
    "fbgemm-fp8": (lambda _: _everywhere(Scheme("fp8")), "parts"),
    "mxfp8": (lambda _: _everywhere(Scheme("fp8", MX_SCALES)), "parts"),
    # vLLM runs only the experts of these in their quantised type.
    "mxfp4": (lambda _: Quantisation(experts=Scheme("fp4")), "parts"),
    "experts-int8": (lambda _: Quantisation(experts=Scheme("int8", WEIGHTS_ONLY)), "parts"),
    "w4afp8": (lambda _: Quantisation(Scheme("fp8", BLOCK_SCALES), Scheme("int4")), "parts"),
    "w8a8-int8": (lambda _: _everywhere(Scheme("int8")), "parts"),
    "awq": (_integers, "substring"),
    "gptq": (_integers, "parts"),
    "auto-round": (_integers, "parts"),
    "bitsandbytes": (_bitsandbytes, "parts"),
    "compressed-tensors": (_compressed_tensors, "exact"),
    "modelopt": (_modelopt, "substring"),
    "quark": (_quark, "parts"),
}
