"""One of vLLM's attention layers with its paged cache, outside any model or server.

It is set up through private functions, as vLLM's engine and model runner do.
"""

import functools
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm import config as configs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention as Layer
from vllm.model_executor.models.registry import ModelRegistry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import utils as backends
from vllm.v1.worker.gpu import attn_utils

from rocmtune.core.backends.stack_attention.workload import PagedAttention
from rocmtune.core.kernels import tensors

_NAME = "model.layers.0.self_attn.attn"
_MOST_BLOCK_TOKENS = 256
_PLANS_LAYOUTS = hasattr(attn_utils, "get_kv_cache_layer_configs")
"""This is false in vLLM 0.26, whose cache is set up through other functions."""


class PagedLayer:
    """This is a layer on one back end, with the cache and the metadata of one batch."""

    def __init__(self, shape: PagedAttention, backend: str | None, device: torch.device) -> None:
        """With no back end, vLLM chooses as it would for a server."""
        self._shape, self._device = shape, device
        self._config = config = _config_for(shape, backend)
        with configs.set_current_vllm_config(config), set_default_torch_dtype(shape.output_dtype):
            self._layer = Layer(
                shape.heads,
                shape.k,
                shape.k**-0.5,
                shape.kv_heads,
                cache_config=config.cache_config,
                prefix=_NAME,
            ).to(device)
            current_platform.update_block_size_for_backend(config)
            self._cache_config = self._plan_cache()
            self._groups, _, self._block_sizes = attn_utils.init_attn_backend(
                self._cache_config, config, device
            )
            self._slots, self._step_slots, self._metadata = self._plan_step(self._block_sizes[0])

    @property
    def backend(self) -> str:
        return str(self._layer.get_attn_backend().get_name())

    def filled_cache(self, keys_and_values: Tensor) -> Tensor:
        """Returns a paged cache that holds the keys and values, given as [2, B, N, HKV, K]."""
        context = self._config.compilation_config.static_forward_context
        with configs.set_current_vllm_config(self._config):
            if _PLANS_LAYOUTS:
                attn_utils.init_kv_cache(
                    *(context, self._cache_config, self._device, self._block_sizes, self._config),
                    attn_groups=self._groups[0],
                )
            else:
                attn_utils.init_kv_cache(
                    *([], context, self._cache_config, self._groups, self._device, "auto"),
                    *(self._block_sizes, self._config),
                )
        cache: Tensor = self._layer.kv_cache
        keys, values = keys_and_values.flatten(1, 2)
        self._layer.impl.do_kv_cache_update(self._layer, keys, values, cache, self._slots.flatten())
        return cache

    def step(self, queries: Tensor, cache: Tensor, new_keys_and_values: Tensor) -> Tensor:
        if _PLANS_LAYOUTS:
            self._layer.bind_kv_cache(cache)
        else:
            self._layer.kv_cache = cache
        slots = {_NAME: self._step_slots}
        with set_forward_context({_NAME: self._metadata}, self._config, slot_mapping=slots):
            out: Tensor = self._layer(queries, *new_keys_and_values)
        return out

    def _plan_cache(self) -> Any:
        config, shape = self._config, self._shape
        tokens = (len(shape.new_tokens) + 1) * (shape.n + _MOST_BLOCK_TOKENS)
        size = tokens * 2 * shape.kv_heads * shape.k * tensors.ELEMENT_BYTES
        if not _PLANS_LAYOUTS:
            from vllm.v1.core import kv_cache_utils

            specs = attn_utils.get_kv_cache_spec(config)
            return kv_cache_utils.get_kv_cache_configs(config, [specs], [size])[0]
        from vllm.v1.core import kv_cache_planning

        layers = attn_utils.get_kv_cache_layer_configs(config)
        layouts = backends.get_supported_kv_cache_layouts([self._layer.get_attn_backend()])
        backends.resolve_kv_cache_layout(config, [[e.name for e in layouts]], layers.values())
        groups = kv_cache_planning.get_global_kv_cache_groups(config, [layers])
        if hasattr(kv_cache_planning, "plan_kv_cache"):
            _, of_the_workers = kv_cache_planning.plan_kv_cache(config, [layers], [size], groups)
            return of_the_workers[0]
        return kv_cache_planning.get_kv_cache_configs(config, [layers], [size], groups)[0]

    def _plan_step(self, block_tokens: int) -> tuple[Tensor, Tensor, Any]:
        """Returns the cache's slots for all tokens and for this step's, and the metadata."""
        shape, device = self._shape, self._device
        new, requests = torch.tensor(shape.new_tokens), len(shape.new_tokens)
        blocks, slots, step_slots = shape.cache_places(block_tokens, device)
        starts = torch.cat([new.new_zeros(1), new.cumsum(0)]).int()
        lengths = torch.full((requests,), shape.n, dtype=torch.int32)
        batch = CommonAttentionMetadata(
            query_start_loc=starts.to(device),
            query_start_loc_cpu=starts,
            seq_lens=lengths.to(device),
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=requests,
            num_actual_tokens=sum(shape.new_tokens),
            max_query_len=shape.m,
            max_seq_len=shape.n,
            block_table_tensor=blocks.int(),
            slot_mapping=step_slots,
            is_prefilling=new > 1,
        )
        return slots, step_slots, self._groups[0][0].get_metadata_builder().build(0, batch)


def _config_for(shape: PagedAttention, backend: str | None) -> Any:
    length = shape.n + 1
    sizes = shape.model_config(length) | {"architectures": [_NoModel.__name__]}
    scheduler = configs.SchedulerConfig(
        max_model_len=length,
        is_encoder_decoder=False,
        max_num_seqs=len(shape.new_tokens),
        max_num_batched_tokens=max(sum(shape.new_tokens), length),
    )
    return configs.VllmConfig(
        model_config=_model_of(json.dumps(sizes), shape.dtype, length),
        scheduler_config=scheduler,
        attention_config=configs.AttentionConfig(backend=backend),
    )


class _NoModel(torch.nn.Module):
    """This stands in for a model's class.

    vLLM takes a config only if it knows the class, and would start a process to inspect one of its
    own.
    """

    def __init__(self, vllm_config: Any, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: Tensor) -> None: ...
    def forward(self, input_ids: Tensor, positions: Tensor) -> None: ...
    def compute_logits(self, hidden_states: Tensor) -> None: ...


@functools.cache
def _model_of(config_text: str, dtype: str, length: int) -> Any:
    """Returns the config of a one-layer model, from which the back ends read their sizes."""
    ModelRegistry.register_model(_NoModel.__name__, _NoModel)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(config_text)
        return configs.ModelConfig(
            model=folder,
            dtype=tensors.TORCH_DTYPE_NAMES[dtype],
            max_model_len=length,
            skip_tokenizer_init=True,
        )
