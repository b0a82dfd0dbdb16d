"""Keeps keys and tokens out of everything that is stored."""

import os
import re
from collections.abc import Sequence

NOTIFY_VARIABLE = "ROCMTUNE_NOTIFY"
API_KEY_VARIABLES = ("VLLM_API_KEY", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE")
_SECRET_NAME = re.compile(
    r"(.*[_-])?(token|key|secret|password|passwd|credentials)|.*secret.*|-hft", re.IGNORECASE
)
_SHORTEST_SECRET = 8


def is_secret(name: str) -> bool:
    """Of a flag or a variable. Kernels have switches such as SGLANG_USE_AITER_FP8_PER_TOKEN."""
    is_about_text = re.search(r"(per|eos|bos|pad|stop)[_-]token$", name, re.IGNORECASE)
    return name == NOTIFY_VARIABLE or bool(_SECRET_NAME.fullmatch(name) and not is_about_text)


def variable_for(flag: str) -> str:
    return "HF_TOKEN" if flag == "-hft" else re.sub(r"\W", "_", flag.lstrip("-")).upper()


def withheld(command: Sequence[str]) -> list[str]:
    """With `${API_KEY}` for the values of `--api-key`, and so on."""
    words: list[str] = []
    flag, values = None, 0
    for word in command:
        name, equals, _ = word.partition("=")
        if word.startswith("-") and (values or flag is None or word.startswith("--")):
            flag, values = name if is_secret(name) else None, len(equals)
            words += [name, f"${{{variable_for(name)}}}"] if flag and equals else [word]
        elif flag and not values:
            words.append(f"${{{variable_for(flag)}}}")
            values = 1
        elif flag != "--api-key" or "{" in word:  # vLLM takes several keys.
            words.append(word)
    return words


def in_environment() -> dict[bytes, bytes]:
    """Each secret, and what to show in its place."""
    return {
        os.fsencode(secret): os.fsencode(f"<{name}>")
        for name, value in os.environ.items()
        if is_secret(name)
        for secret in value.split()
        if len(secret) >= _SHORTEST_SECRET
    }
