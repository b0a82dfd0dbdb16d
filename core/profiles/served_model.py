"""Defines the model that a traced server ran, with the settings that change its kernels' work."""

from dataclasses import dataclass

from rocmtune.core.inputs.model_config import ModelConfig


@dataclass(frozen=True)
class ServedModel:
    """A model's config, with what is known of how it was served. The trace shows the rest."""

    config: ModelConfig
    tp: int | None = None
    is_expert_parallel: bool = False
    kv_dtype: str | None = None
