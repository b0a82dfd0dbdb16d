"""How many of the settings in AMD's published launch commands the catalogues have.

Usage: python benchmarks/knob_coverage.py INFERENCEX ATOM, with a checkout of each. A setting counts
once for each file that sets it. The count is by pattern, and of names, not of values or gains.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from rocmtune.core.serving.adapters import ADAPTERS
from rocmtune.core.serving.adapters.adapter import Adapter
from rocmtune.core.serving.knobs.catalogue import catalogue_of
from rocmtune.core.serving.setting_kinds import is_setting

LAUNCHES = {
    "atom": r"atom\.entrypoints\.openai_server",
    "sglang": r"sglang\.launch_server|sglang serve",
    "vllm": r"vllm serve",
}
NOT_ABOUT_SPEED = re.compile(
    # Addresses, parsers, logging, loading and time-outs.
    r"^--(model|model-path|host|port|server-port|served-model-name|trust-remote-code|dtype)$"
    r"|parser|tool-choice|chat-template|tokenizer-mode|log|metrics|profil|loader|load-format"
    r"|timeout|visible-devices|^hf-|safetensors|mmap|pythonpath|default-thinking|reasoning-effort"
    # The prefix cache and the context's length suit a benchmark more than a deployment.
    r"|prefix-caching|radix-cache|max-model-len|context-length"
)
_FLAG = r"(?<![\w-])(--[a-z][\w.-]+|-(?:tp|dp|pp|cc)\b[\w.]*)"


def settings_in(text: str, adapter: Adapter) -> set[str]:
    """Returns the flags of a file's launch commands, those of its shell variables included."""
    text = re.sub(r"(^|\s)#.*", "", text).replace("\\\n", " ")
    # A shell array may span lines.
    text = re.sub(r"=\((?:[^()]|\([^()]*\))*\)", lambda match: match[0].replace("\n", " "), text)
    launches = re.findall(rf"(?:{LAUNCHES[adapter.name]})(.*)", text)
    used = set(re.findall(r"\$\{?(\w+)", " ".join(launches)))
    assigned = re.findall(r"\b(\w+)\+?=(.*)", text)
    arrays = {name for name, value in assigned if re.search(LAUNCHES[adapter.name], value)}
    parts = [*launches, *(value for name, value in assigned if name in used | arrays)]
    flags = re.findall(_FLAG, re.sub(r"\$\([^()]*\)", "", " ".join(parts)))
    # A variable that the script reads back, and does not export, is the script's own.
    exported = " ".join(re.findall(r"\bexport (.*)", text))
    own = set(re.findall(r"\$\{?(\w+)", text)) - set(re.findall(r"(?:^| )(\w+)", exported))
    variables = set(re.findall(r"(?<![\w$])([A-Z][A-Z0-9_]+)=", text)) - own
    found = {adapter.dialect.canonical(flag.replace("--no-", "--")) for flag in flags}
    found |= {name for name in variables if is_setting(name, adapter.env_prefixes)}
    return {name for name in found if not NOT_ABOUT_SPEED.search(name.lower().replace("_", "-"))}


def report(title: str, files: Iterable[Path]) -> None:
    counts: dict[str, Counter[str]] = {name: Counter() for name in (*LAUNCHES, "all")}
    missing: Counter[str] = Counter()
    for file in files:
        text = file.read_text()
        framework = next((name for name, each in LAUNCHES.items() if re.search(each, text)), None)
        if framework is None:
            continue
        adapter = ADAPTERS[framework]
        catalogue, found = catalogue_of(adapter.catalogue), Counter(files=1)
        for name in settings_in(text, adapter):
            knobs = [knob.name for knob in catalogue if adapter.dialect.overlap(knob.name, name)]
            # A key that the catalogue lacks is not covered by its object's entry.
            knobs = [each for each in knobs if "." in each or "." not in name]
            found.update(uses=1, listed=bool(knobs), searched=bool(catalogue.searched & {*knobs}))
            missing.update([] if knobs else [f"{framework} {name}"])
        counts[framework].update(found)
        counts["all"].update(found)
    print(title)
    for name, count in counts.items():
        if uses := count["uses"]:
            print(
                f"  {name}: {count['files']} files, {uses} uses, {count['listed'] / uses:.0%} in "
                f"the catalogue, {count['searched'] / uses:.0%} with values to try"
            )
    print("  most often missing:", ", ".join(f"{n} ({c})" for n, c in missing.most_common(12)))


def main(inferencex: Path, atom: Path) -> None:
    scripts = inferencex / "benchmarks" / "single_node"
    fixed = [*scripts.glob("fixed_seq_len/**/*mi3*.sh"), *atom.glob("recipes/*.md")]
    report("Fixed-length scripts and ATOM's recipes", sorted(fixed))
    report("Agentic scripts", sorted(scripts.glob("agentic/**/*mi3*.sh")))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
