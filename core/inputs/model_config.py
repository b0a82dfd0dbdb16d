"""This module reads a Hugging Face config.json from a file or from the hub."""

import copy
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from rocmtune.core.errors import InputError
from rocmtune.core.inputs.quantisation import (
    Module,
    Quantisation,
    QuantisationError,
    Scheme,
    read_quantisation,
)
from rocmtune.core.io.files import read_text
from rocmtune.core.io.json_text import parse_json
from rocmtune.core.kernels.gemm.shape import LARGEST_DIMENSION, dtype_named

FILE_NAME = "config.json"
# Where ModelOpt, GPTQ and AWQ describe a checkpoint whose config.json does not.
_SIDE_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_QUANTISATION_KEY = "quantization_config"


class ModelConfig:
    """A config gives checked access to a model's fields, including those of its `text_config`."""

    def __init__(self, label: str, text: str) -> None:
        self.label = label
        self.text = text
        """The same config can be made again from this JSON, which includes any side file."""
        self._source = text
        outer = parse_json(text, label)
        inner = outer.get("text_config") if isinstance(outer, dict) else None
        self._fields: dict[str, Any] = outer | inner if isinstance(inner, dict) else outer
        if not isinstance(outer, dict) or not isinstance(self._fields.get("model_type"), str):
            raise InputError(f"{label}: not a Hugging Face model config, as it has no model_type")
        self.model_type: str = self._fields["model_type"]
        self._fields[_QUANTISATION_KEY] = (
            self.get(_QUANTISATION_KEY)
            or outer.get(_QUANTISATION_KEY)
            or self.get("compression_config")
        )
        self._schemes: dict[tuple[Module, int | None], Scheme] = {}

    def get(self, name: str) -> Any:
        return self._fields.get(name)

    def section(self, name: str) -> "ModelConfig | None":
        """Returns the same checked access to a nested object, or None if the field is not one."""
        return self.part(self.get(name))

    def part(self, fields: object) -> "ModelConfig | None":
        """Returns the same checked access to any object of this config, or None if it is none."""
        if not isinstance(fields, dict):
            return None
        found = copy.copy(self)
        found._fields = fields
        return found

    def optional(self, *names: str) -> int:
        """Returns the first of these sizes that is set, or 0."""
        for name in names:
            value = self._fields.get(name)
            if value in (None, 0):
                continue
            if type(value) is not int or not 0 < value <= LARGEST_DIMENSION:
                raise self.error(name, f"{name} is {value!r}, which is not a positive whole number")
            return value
        return 0

    def size(self, *names: str) -> int:
        """Returns the first of these sizes that is set, and raises InputError if none is."""
        if value := self.optional(*names):
            return value
        raise self.error(names[0], f"{names[0]} is missing or 0")

    @property
    def experts(self) -> int:
        return self.optional(
            "num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts"
        )

    @property
    def has_draft_layers(self) -> bool:
        """Returns whether the checkpoint has layers for multi-token prediction."""
        return self.optional("num_nextn_predict_layers", "mtp_num_hidden_layers") > 0

    @property
    def context_tokens(self) -> int | None:
        """Returns the most tokens that a request can have, or None if that is not plain."""
        # Scaled positions stretch the context by rules that differ from model to model.
        if re.search(r'"(factor|model_max_length|max_seq_len|seq_length)"', self.text):
            return None
        return self.optional("max_position_embeddings") or None

    @property
    def has_own_code(self) -> bool:
        """Returns whether the checkpoint names Python files of its own for a server to load."""
        return bool(self.get("auto_map"))

    @property
    def head_dim(self) -> int:
        return self.optional("head_dim") or self.size("hidden_size") // self.size(
            "num_attention_heads"
        )

    def error(self, name: str, cause: str) -> InputError:
        """Returns an InputError that gives the line of the field with this name."""
        # A nested text_config repeats the names of its siblings, so look there first.
        text = self._source
        offset = text.find(f'"{name}"', max(text.find('"text_config"'), 0))
        offset = offset if offset >= 0 else text.find(f'"{name}"')
        line = f", line {text.count(chr(10), 0, offset) + 1}" if offset >= 0 else ""
        return InputError(f"{self.label}{line}: {cause}")

    def schemes_of(self, module: Module, layers: Iterable[int | None]) -> Counter[Scheme]:
        """Counts how many of these layers have the module in each type, quantised or not."""
        dtype = dtype_named(str(self.get("dtype") or self.get("torch_dtype")))
        # Servers run fp32 checkpoints in 16 bits.
        plain, found = Scheme("fp16" if dtype == "fp16" else "bf16"), Counter[Scheme]()
        for layer in layers:
            if (module, layer) not in self._schemes:
                try:
                    scheme = self._quantisation.scheme_of(module, layer)
                except QuantisationError as error:
                    raise self.error(error.name, str(error)) from None
                self._schemes[module, layer] = scheme or plain
            found[self._schemes[module, layer]] += 1
        return found

    @cached_property
    def _quantisation(self) -> Quantisation:
        fields = self.get(_QUANTISATION_KEY)
        # DeepSeek-V4 gives its experts' type outside the quantisation's own object.
        if isinstance(fields, dict) and fields and (dtype := self.get("expert_dtype")):
            fields = {"expert_dtype": dtype} | fields
        return read_quantisation(fields)

    def with_quantisation(self, quantisation: object) -> "ModelConfig":
        """Returns a copy with this `quantization_config`, or with none."""
        left_out = ("text_config", "compression_config")
        fields = {name: value for name, value in self._fields.items() if name not in left_out}
        found = ModelConfig(self.label, json.dumps(fields | {_QUANTISATION_KEY: quantisation}))
        found._source = self._source
        return found


def read_config(path: Path, text: str | None = None) -> ModelConfig:
    """Reads a config file, whose text may be given, and any side file beside it."""
    config = ModelConfig(str(path), read_text(path) if text is None else text)
    if not path.name.endswith(FILE_NAME):
        return config
    # Collections of configs put the model's name in front of each file's.
    prefix = path.name.removesuffix(FILE_NAME)
    return _with_side_file(config, lambda name: path.with_name(prefix + name))


def fetch(model_id: str) -> ModelConfig:
    """Reads a config from the hub, or from the local cache if the hub cannot be reached."""
    import huggingface_hub
    from huggingface_hub import errors

    is_offline = False

    def download(name: str) -> Path:
        nonlocal is_offline
        try:
            if name == FILE_NAME or not is_offline:
                return Path(huggingface_hub.hf_hub_download(model_id, name))
        except Exception as error:  # Its errors share no base class across releases.
            is_offline = isinstance(error, errors.LocalEntryNotFoundError)
            if name == FILE_NAME or not isinstance(error, errors.EntryNotFoundError):
                cause = next(filter(None, str(error).splitlines()), type(error).__name__)
                raise InputError(
                    f"{model_id}: no such file, and the Hugging Face hub gave no {name} for it "
                    f"({cause}). A gated model needs HF_TOKEN; offline, give the path of its "
                    f"{FILE_NAME}"
                ) from error
        # It is not on the hub, or the hub is out of reach; the cache may have it all the same.
        return path.with_name(name)

    path = download(FILE_NAME)
    return _with_side_file(ModelConfig(model_id, read_text(path)), download)


def _with_side_file(config: ModelConfig, path_of: Callable[[str], Path]) -> ModelConfig:
    """Adds a side file's quantisation if the config does not describe its layers, as vLLM does."""
    own = config.get(_QUANTISATION_KEY)
    # Some ModelOpt checkpoints name the method here, and their layers only in the side file.
    is_a_stub = (
        isinstance(own, dict)
        and str(own.get("quant_method")).startswith("modelopt")
        and not own.keys() & {"ignore", "exclude_modules", "quantized_layers", "quantization"}
    )
    for name in _SIDE_FILES[:1] if is_a_stub else () if own else _SIDE_FILES:
        if (path := path_of(name)).is_file():
            quantisation = parse_json(read_text(path), path)
            return config.with_quantisation(quantisation)
    return config
