"""Checks that a server keeps the baseline's abilities, so that it can be deployed in its place."""

import re
from collections.abc import Mapping

from rocmtune.core.errors import InputError
from rocmtune.core.serving import argv
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session.server_run import UNSET, ServerRun
from rocmtune.core.session.settings import Value

_PREFIX_CACHE = re.compile(r"prefix.?cach|radix.?cache|cache.prompt|cache.reuse|cache.ram", re.I)
_DRAFTS = re.compile(r"speculative|^--(spec|draft)-|-draft$", re.IGNORECASE)
_NEGATIVE_NAME = re.compile(r"(^|[^a-z])(no|disable)[^a-z]", re.IGNORECASE)


def lowers_a_capacity(command: ServerCommand, setting: str, value: Value) -> bool:
    """Returns whether a value would cap traffic that the baseline takes, and no test sends."""
    role = command.role_of(setting) or ""
    # Without chunked prefill, the token budget is also the longest prompt.
    is_whole = command.baseline_value("--enable-chunked-prefill") is False
    if role not in ("max_seqs", "memory_fraction", "context") and not (
        role == "max_batched_tokens" and is_whole
    ):
        return False
    today = command.baseline_value(setting)
    if isinstance(today, str) or today <= 0:
        today = argv.count_in(today) or command.adapter.default_capacities.get(role, float("inf"))
    return not isinstance(value, str) and value < today


def why_unproven(command: ServerCommand, params: Mapping[str, Value]) -> str | None:
    """Returns why no measurement of ours could show that these settings are a gain."""
    traffic = command.run.traffic
    for name, value in command.changes(params).items():
        if _is_about_drafts(command, name) and not traffic.is_real_text:
            return (
                "made-up prompts are random words, whose drafts are accepted far more or less "
                "often than real text's; give your own chats as --traffic, or --prompts"
            )
        is_false = str(value).lower() in ("0", "false", "off")
        is_negative = bool(_NEGATIVE_NAME.search(name))
        is_off = (value != UNSET and not is_false) if is_negative else is_false
        if _PREFIX_CACHE.search(name) and is_off and not traffic.reuses_prefixes:
            return (
                "no prompt of the load shares a prefix, so it would show the prefix cache's cost "
                "and none of its gain; give your own requests as --traffic, or if they share "
                "none either, turn the cache off in your own command"
            )
    return None


def _is_about_drafts(command: ServerCommand, setting: str) -> bool:
    return command.role_of(setting) == "speculative" or bool(_DRAFTS.search(setting))


def lost_context(
    command: ServerCommand, params: Mapping[str, Value], reported: Mapping[str, int]
) -> str | None:
    """Returns what a running server has lost of the baseline's context, unless that was asked."""
    ours, theirs = reported.get("context"), command.run.capacities.get("context")
    was_asked = command.adapter.roles.get("context") in command.changes(params)
    if ours and theirs and ours < theirs and not was_asked:
        return f"it would refuse long requests: it takes {ours} tokens, and the baseline {theirs}"
    return None


def stated_context(command: ServerCommand) -> int | None:
    """Returns the most tokens that a request can have, going by the command or the model."""
    by_role = command.by_role({})
    if tokens := argv.count_in(by_role.get("context")):
        return command.adapter.context_per_request(tokens, by_role, command.arguments)
    overrides = re.search("override|rope", " ".join(command.all_arguments))
    return None if overrides else command.run.traits.context_tokens


def check_the_load_fits(run: ServerRun, context_tokens: int | None) -> None:
    """Raises InputError if a request of the load is longer than the server's context."""
    traffic = run.traffic
    # A traffic file's longest requests are left out and counted.
    if traffic.file or not context_tokens or traffic.shape.longest_tokens <= context_tokens:
        return
    prompt_tokens = traffic.shape.longest_tokens - traffic.output_tokens
    prompt = f"{prompt_tokens} input and " if traffic.input_tokens else ""
    raise InputError(
        f"a request of the load has {prompt}{traffic.output_tokens} output tokens, and the "
        f"server's context holds {context_tokens}; shorten the load with input_tokens and "
        "output_tokens (--isl, --osl), or give the server a longer context"
    )
