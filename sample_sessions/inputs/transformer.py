"""A transformer to profile: Llama-3.1-8B's layers with random weights, or tiny ones on a CPU.

Each step prefills one prompt and decodes one token for a batch of other requests.

    rocmtune profile --skip 2 --steps 3 -- python sample_sessions/inputs/transformer.py
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

ON_GPU = torch.cuda.is_available()
HIDDEN, MLP, VOCABULARY, LAYERS = (4096, 14336, 128256, 8) if ON_GPU else (256, 896, 2048, 2)
PROMPT_TOKENS, REQUESTS, CONTEXT_TOKENS = (2048, 32, 1024) if ON_GPU else (32, 4, 64)
HEADS, KV_HEADS = 32, 8
HEAD_DIM = HIDDEN // HEADS


class Layer(nn.Module):
    """One decoder layer, with attention and a feed-forward block."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(HIDDEN), nn.RMSNorm(HIDDEN)
        self.qkv = nn.Linear(HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD_DIM, bias=False)
        self.out = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.gate_up = nn.Linear(HIDDEN, 2 * MLP, bias=False)
        self.down = nn.Linear(MLP, HIDDEN, bias=False)
        self.cache = torch.randn(2, REQUESTS, KV_HEADS, CONTEXT_TOKENS, HEAD_DIM)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        is_prefill = x.shape[1] > 1
        if not is_prefill:
            self.cache[0, :, :, -1:], self.cache[1, :, :, -1:] = k, v
            k, v = self.cache
        mixed = functional.scaled_dot_product_attention(
            q, k, v, is_causal=is_prefill, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return torch.add(x, self.down(functional.silu(gate) * up))


class Step(nn.Module):
    """The layers and the output head, as one step of serving runs them."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)))
        self.head = nn.Linear(HIDDEN, VOCABULARY, bias=False)

    def forward(self, prompt: Tensor, batch: Tensor) -> Tensor:
        self.layers(prompt)
        logits: Tensor = self.head(self.layers(batch))
        return logits.argmax(dim=-1)


if __name__ == "__main__":
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda" if ON_GPU else "cpu"), torch.no_grad():
        step = Step()
        prompt, batch = torch.randn(1, PROMPT_TOKENS, HIDDEN), torch.randn(REQUESTS, 1, HIDDEN)
        for _ in range(6):
            step(prompt, batch).cpu()
