"""A Hugging Face config.json, from a file or the hub, with checked access to its fields."""

import json
import re
from pathlib import Path
from typing import Any

from rocmtune.core.errors import InputError
from rocmtune.core.formats.files import read_text
from rocmtune.core.formats.gemm_shape import LARGEST_DIMENSION, dtype_named

FILE_NAME = "config.json"
# What quantisers leave alone unless told otherwise.
_NEVER_QUANTISED = ("lm_head", "gate", "router", "shared_expert_gate", "weights_proj")


class ModelConfig:
    def __init__(self, label: str, text: str) -> None:
        self.label = label
        self.text = text
        try:
            outer = json.loads(text)
        except json.JSONDecodeError as error:
            raise InputError(f"{label}, line {error.lineno}: not valid JSON: {error.msg}") from None
        except (RecursionError, ValueError):
            raise InputError(f"{label}: not valid JSON") from None
        inner = outer.get("text_config") if isinstance(outer, dict) else None
        self._fields: dict[str, Any] = outer | inner if isinstance(inner, dict) else outer
        if not isinstance(outer, dict) or not isinstance(self._fields.get("model_type"), str):
            raise InputError(f"{label}: not a Hugging Face model config, as it has no model_type")
        self.model_type: str = self._fields["model_type"]

    def get(self, name: str) -> Any:
        return self._fields.get(name)

    def optional(self, *names: str) -> int:
        """The first of these sizes that is set, or 0."""
        for name in names:
            value = self._fields.get(name)
            if value in (None, 0):
                continue
            if type(value) is not int or not 0 < value <= LARGEST_DIMENSION:
                raise self.error(name, f"{name} is {value!r}, which is not a positive whole number")
            return value
        return 0

    def size(self, *names: str) -> int:
        if value := self.optional(*names):
            return value
        raise self.error(names[0], f"{names[0]} is missing or 0")

    @property
    def experts(self) -> int:
        return self.optional("num_local_experts", "n_routed_experts", "num_experts")

    @property
    def head_dim(self) -> int:
        return self.optional("head_dim") or self.size("hidden_size") // self.size(
            "num_attention_heads"
        )

    @property
    def has_block_scales(self) -> bool:
        """Rather than one scale for each row, or for the whole weight."""
        text = json.dumps(self.get("quantization_config"))
        return re.search(r'"(weight_block_size|block_structure)": \[|per_block', text) is not None

    def error(self, name: str, cause: str) -> InputError:
        # A nested text_config repeats the names of its siblings, so look there first.
        start = max(self.text.find('"text_config"'), 0)
        offset = self.text.find(f'"{name}"', start)
        offset = offset if offset >= 0 else self.text.find(f'"{name}"')
        line = f", line {self.text.count(chr(10), 0, offset) + 1}" if offset >= 0 else ""
        return InputError(f"{self.label}{line}: {cause}")

    def dtype_of(self, module: str) -> str:
        """The type of a linear layer's weights; `module` is as in `self_attn.q_proj`."""
        quantisation = self.get("quantization_config")
        if isinstance(quantisation, dict) and quantisation and _is_quantised(module, quantisation):
            return _quantised_dtype(quantisation)
        dtype = dtype_named(str(self.get("dtype") or self.get("torch_dtype")))
        # Servers run fp32 checkpoints in 16 bits.
        return "fp16" if dtype == "fp16" else "bf16"


def _is_quantised(module: str, quantisation: dict[str, Any]) -> bool:
    if module.rpartition(".")[2] in _NEVER_QUANTISED:
        return False
    # A middle layer stands for all, as the first and last are often treated apart.
    full_name = f"model.layers.5.{module}"
    for key in ("modules_to_not_convert", "ignore", "ignored_layers", "exclude"):
        patterns = quantisation.get(key)
        for pattern in map(str, patterns if isinstance(patterns, list) else ()):
            if pattern.startswith("re:"):
                expression = pattern.removeprefix("re:")
            else:
                expression = rf"(.*\.)?{re.escape(pattern).replace(re.escape('*'), '.*')}(\.|$)"
            try:
                if re.match(expression, full_name):
                    return False
            except re.error:
                continue
    return True


def _quantised_dtype(quantisation: dict[str, Any]) -> str:
    text = json.dumps(quantisation).lower()
    is_4_bit = re.search(r'bits": 4|4bit": true|[a-z]p4', text)
    is_float = re.search(r'fp[48]|"type": "float"', text)
    return f"{'fp' if is_float else 'int'}{4 if is_4_bit else 8}"


def fetch(model_id: str) -> ModelConfig:
    """From the local Hugging Face cache if the hub cannot be reached."""
    import huggingface_hub

    try:
        path = huggingface_hub.hf_hub_download(model_id, FILE_NAME)
    except Exception as error:  # Its errors share no base class across releases.
        cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise InputError(
            f"{model_id}: no such file, and the Hugging Face hub gave no {FILE_NAME} for it "
            f"({cause}). A gated model needs HF_TOKEN; offline, give the path of its {FILE_NAME}"
        ) from error
    return ModelConfig(model_id, read_text(Path(path)))
