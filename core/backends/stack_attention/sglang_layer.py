"""One of SGLang's attention layers with its cache, outside any model or server.

A back end is built from a model runner. SGLang ships one without a model for its own tests of
attention, and keeps it in step with the back ends, so that one is used. The settings are those that
SGLang resolves for a server, such as its page size and its number of splits.
"""

import contextlib
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode
from sglang.srt.server_args import ServerArgs
from sglang.test.kits.attention_unittest.attention_methods import dense_attention as kit
from torch import Tensor

from rocmtune.core.backends.stack_attention.workload import PagedAttention
from rocmtune.core.backends.stack_layers import publish_to_sglang
from rocmtune.core.kernels import tensors

# SGLang's pages usually hold one token, but it gives a prompt neighbouring ones.
_FEWEST_NEIGHBOURS = 16


class PagedLayer:
    """This is a layer on one back end, with the cache and the metadata of one batch."""

    def __init__(self, shape: PagedAttention, backend: str | None, device: torch.device) -> None:
        """With no back end, SGLang chooses as it would for a server."""
        self._shape, self._device = shape, device
        self._mode = ForwardMode.DECODE if shape.is_decoding else ForwardMode.EXTEND
        self._settings, model = _resolve(shape, backend, device)
        of_prompts, of_decoding = runtime_context.attention_backends()
        self.backend: str = of_decoding if shape.is_decoding else of_prompts
        page_tokens = runtime_context.get_schedule().page_size
        block_tokens = math.lcm(page_tokens, _FEWEST_NEIGHBOURS)
        _, self._slots, step_slots = shape.cache_places(block_tokens, device)
        self._runner = self._make_runner(model, page_tokens, shape.n + 2 * block_tokens)
        self._pool = self._runner.token_to_kv_pool
        self._layer = RadixAttention(shape.heads, shape.k, shape.k**-0.5, shape.kv_heads, 0)
        self._batch = self._make_batch(step_slots)
        self._backend = ATTENTION_BACKENDS[self.backend](self._runner)
        self._is_in_a_graph = shape.is_decoding and self._plan_a_graph()
        if not self._is_in_a_graph:
            self._backend.init_forward_metadata(self._batch)

    def filled_cache(self, keys_and_values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a new cache that holds the keys and values, given as [2, B, N, HKV, K]."""
        publish_to_sglang(self._settings)
        cache = torch.zeros_like(self._pool.k_buffer[0]), torch.zeros_like(self._pool.v_buffer[0])
        self._pool.k_buffer[0], self._pool.v_buffer[0] = cache
        keys, values = keys_and_values.flatten(1, 2)
        self._pool.set_kv_buffer(self._layer, self._slots.flatten(), keys, values)
        return cache

    def step(self, queries: Tensor, cache: Any, new_keys_and_values: Tensor) -> Tensor:
        publish_to_sglang(self._settings)
        self._pool.k_buffer[0], self._pool.v_buffer[0] = cache
        # Some back ends choose another kernel while SGLang says that it is capturing a graph.
        capturing = model_capture_mode() if self._is_in_a_graph else contextlib.nullcontext()
        with capturing, forward_context(ForwardContext(attn_backend=self._backend)):
            out: Tensor = self._layer(queries, *new_keys_and_values, self._batch)
        return out

    def _make_runner(self, model: Any, page_tokens: int, room_tokens: int) -> Any:
        shape = self._shape
        case = kit.DenseAttentionCase(
            name="",
            backend=self.backend,
            forward_mode=self._mode,
            num_heads=shape.heads,
            num_kv_heads=shape.kv_heads,
            page_size=page_tokens,
            prefix_lens=tuple(shape.n - new for new in shape.new_tokens),
        )
        runner = kit.MockModelRunner(
            case=case,
            model_config=model,
            dtype=shape.output_dtype,
            device=self._device.type,
            max_context_len=math.ceil(room_tokens / page_tokens) * page_tokens,
            head_dim=shape.k,
        )
        # It has put the settings of SGLang's tests in the place of ours.
        runner._server_args_override.restore()
        runner.server_args = self._settings
        runner.req_to_token_pool.req_to_token[: len(self._slots), : shape.n] = self._slots
        return runner

    def _make_batch(self, step_slots: Tensor) -> Any:
        shape, device = self._shape, self._device
        new = torch.tensor(shape.new_tokens, dtype=torch.int32)
        lengths = torch.full((len(new),), shape.n)
        positions = torch.cat([torch.arange(shape.n - n, shape.n) for n in shape.new_tokens])
        batch = ForwardBatch(
            forward_mode=self._mode,
            batch_size=len(new),
            input_ids=torch.zeros_like(step_slots),
            req_pool_indices=torch.arange(len(new), device=device),
            seq_lens=lengths.to(device),
            seq_lens_cpu=lengths,
            seq_lens_sum=len(new) * shape.n,
            out_cache_loc=step_slots,
            positions=positions.to(device),
        )
        self._runner.runner_ids.bind_own_plan(batch)
        if not shape.is_decoding:
            cached = shape.n - new
            batch.extend_seq_lens, batch.extend_seq_lens_cpu = new.to(device), new.tolist()
            batch.extend_prefix_lens = cached.to(device)
            batch.extend_prefix_lens_cpu = cached.tolist()
            batch.extend_num_tokens = len(step_slots)
        return batch

    def _plan_a_graph(self) -> bool:
        """Makes the metadata of a capture, then of a replay. Some back ends have no graphs."""
        requests = len(self._slots)
        try:
            self._backend.init_cuda_graph_state(requests, requests)
        except NotImplementedError:
            return False
        self._backend.init_forward_metadata_out_graph(self._batch, in_capture=True)
        self._backend.init_forward_metadata_out_graph(self._batch)
        self._backend.init_forward_metadata_in_graph(self._batch)
        return True


def _resolve(shape: PagedAttention, backend: str | None, device: torch.device) -> tuple[Any, Any]:
    """Publishes the settings of a server for a one-layer model. Returns them, and its config."""
    sizes = shape.model_config(shape.n + 1) | {"architectures": ["LlamaForCausalLM"]}
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(sizes))
        settings = ServerArgs(
            model_path=folder,
            attention_backend=backend,
            device=device.type,
            dtype=tensors.TORCH_DTYPE_NAMES[shape.dtype],
            skip_tokenizer_init=True,
        )
        publish_to_sglang(settings)
        return settings, ModelConfig.from_server_args(settings)
