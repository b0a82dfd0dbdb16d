"""Reads what a server ran in a step from the label that it gave the step in its trace."""

import re
from dataclasses import dataclass

_VLLM = re.compile(r"execute_(?:\d+_)?context_(\d+)\((\w+)\)_generation_(\d+)\((\w+)\)")
_VLLM_SUMS = re.compile(r"sq(\d+)sk(\d+)sqsq(\d+)sqsk(\d+)")
_SGLANG = re.compile(r"step\[(\w+) bs=\d")
_ATOM = re.compile(r"(dummy_)?(?:eager_)?(prefill|decode)\[bs=\d+(?:/(\d+))?")
_FIELD = re.compile(r"(\w+)=(\d+)")


@dataclass(frozen=True)
class Lengths:
    """These are sums over requests, each with q new tokens and k tokens in all."""

    k: int
    q_times_q: int
    q_times_k: int


@dataclass(frozen=True)
class Requests:
    """These are the requests of one step that are in the same phase."""

    count: int = 0
    tokens: int = 0
    lengths: Lengths | None = None
    """Servers give these only in their detailed annotations."""


@dataclass(frozen=True)
class Batch:
    """A batch is what a server ran in one step. It has no tokens if the label does not tell."""

    framework: str
    prefill: Requests = Requests()
    decode: Requests = Requests()
    graph_size: int | None = None
    """The step replays the smallest graph that was captured at this size or more."""
    padded_tokens: int | None = None

    @property
    def tokens(self) -> int:
        return self.prefill.tokens + self.decode.tokens

    @property
    def has_lengths(self) -> bool:
        return bool(self.prefill.lengths or self.decode.lengths)


def batch_of(label: str) -> Batch | None:
    """Returns the batch of a step of vLLM's, SGLang's or ATOM's, or None for any other label."""
    if found := _VLLM.match(label):
        prefill, decode = _vllm_requests(*found.group(1, 2)), _vllm_requests(*found.group(3, 4))
        return Batch("vllm", prefill, decode, prefill.tokens + decode.tokens)
    fields = {name: int(value) for name, value in _FIELD.findall(label)}
    if found := _SGLANG.match(label):
        return _sglang_batch(found[1], fields)
    if found := _ATOM.match(label):
        if found[1]:
            return Batch("atom")
        requests, size = fields["bs"], int(found[3] or fields["bs"])
        all_of_them = Requests(requests, fields.get("tok", 0), _lengths(fields, ""))
        if found[2] == "prefill":
            return Batch("atom", prefill=all_of_them)
        padded = size * (all_of_them.tokens // max(requests, 1))
        return Batch("atom", decode=all_of_them, graph_size=size, padded_tokens=padded)
    return None


def _vllm_requests(count: str, sums: str) -> Requests:
    if found := _VLLM_SUMS.match(sums):
        tokens, *lengths = map(int, found.groups())
        return Requests(int(count), tokens, Lengths(*lengths) if tokens else None)
    return Requests(int(count), int(sums) if sums.isdecimal() else 0)


def _lengths(fields: dict[str, int], prefix: str) -> Lengths | None:
    sums = [fields.get(prefix + name, 0) for name in ("sk", "sqsq", "sqsk")]
    return Lengths(*sums) if all(sums) else None


def _sglang_batch(stage: str, fields: dict[str, int]) -> Batch:
    requests = fields["bs"]
    if stage.startswith("DRAFT"):
        # A drafter is another model than the one that the config describes.
        return Batch("sglang", graph_size=requests)
    prompt_tokens = fields.get("c_sq", fields.get("toks", 0))
    decoded_tokens = fields.get("g_sq", requests if stage == "DECODE" else 0)
    return Batch(
        "sglang",
        Requests(
            fields.get("c", requests if prompt_tokens else 0), prompt_tokens, _lengths(fields, "c_")
        ),
        Requests(
            fields.get("g", requests if decoded_tokens else 0),
            decoded_tokens,
            _lengths(fields, "g_"),
        ),
        prompt_tokens + decoded_tokens if prompt_tokens else requests,
    )
