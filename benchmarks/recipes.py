"""How many launch blocks of a folder of recipes `rocmtune init` imports rightly, as bash judges.

    python benchmarks/recipes.py ATOM/recipes

A launch block is a fenced block that names a vLLM, SGLang or ATOM server's entry point, other than
in a comment or for `pkill`. Real bash runs it in a scratch folder, where PATH holds no program but
stand-ins that record the server's words and variables. The block is also imported, and bash runs
the run file's command in the same way. The import is right if both give the same record.

Recipes use variables that other blocks set, and placeholders such as <model>. The import is given
none of them, and must leave them open; then both runs of bash get the same made-up values. Last, a
patch with new, changed and removed settings is applied to the block with `patch`, and bash must
then record exactly those changes.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import tomlkit
from markdown_it import MarkdownIt

from rocmtune.core.errors import InputError
from rocmtune.core.serving import adapters, template
from rocmtune.core.serving.command import Invocation
from rocmtune.core.serving.deployments import origins, patch, reader

ENTRY_POINT = r"vllm serve|vllm\.entrypoints|sglang\.launch_server|sglang serve|atom\.entrypoints"
PLACEHOLDER = re.compile(r"<(\w[\w ./|-]*)>")
BASH, PATCH = (shutil.which(name) or name for name in ("bash", "patch"))
MASKS = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
OF_THE_SHELL = ("_", "SHLVL", "PWD", "OLDPWD")
# No other program can be found, and a restricted shell can neither name a path nor write a file.
PRELUDE = r"""
record() {
    [[ $* =~ vllm|sglang|atom ]] || return 0
    { printf '%s\0' "$@"; printf '\1'; env -0; printf '\2'; } >&7
}
for program in vllm sglang python python3; do
    eval "$program() { record $program \"\$@\"; }"
done
nohup() { "$@"; }
cd() { :; }
source() { :; }
curl() { curl() { :; }; false; }  # The port is free at first, and then the server answers.
enable -n kill
command_not_found_handle() { echo "output-of-$1"; }
"""
# These redirections only choose where the log goes.
LOG_FILE = re.compile(r"""(?<=\s)(?:&>|[12]?>>?) *(?:"[^"\n]*"|[/\w$.][^\s;]*)""")

Record = tuple[list[str], dict[str, str]]


def blocks_in(folder: Path) -> list[tuple[str, str]]:
    return [
        (f"{path.relative_to(folder)}:{token.map[0] + 1}", token.content)
        for path in sorted(folder.rglob("*.md"))
        for token in MarkdownIt().parse(path.read_text())
        if token.type == "fence"
        and token.map
        and re.search(rf"(?m)^(?!\s*(#|pkill)).*({ENTRY_POINT})", token.content)
    ]


def run_in_bash(script: str, variables: dict[str, str]) -> list[Record]:
    """Returns the words and variables of each server that a script starts."""
    script = PLACEHOLDER.sub(lambda match: value_of_placeholder(match[1]), script)
    text = f"exec 7>&1 >/dev/null\n{PRELUDE}\nset -r\n{LOG_FILE.sub('', script)}\nwait"
    output = subprocess.run(
        [BASH, "--norc", "-c", text],
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=20,
        check=False,
    ).stdout
    found = []
    for record in output.split("\2")[:-1]:
        words, pairs = (part.split("\0")[:-1] for part in record.split("\1"))
        env = dict(pair.split("=", 1) for pair in pairs)
        if re.search(ENTRY_POINT, " ".join(words)):
            found.append((words, {n: v for n, v in env.items() if n not in OF_THE_SHELL}))
    return found


def value_of_placeholder(name: str) -> str:
    return "4" if re.search(r"(?i)\d|size|num|tp|port", name) else "filled-in"


def values_for(block: str) -> dict[str, str]:
    """Returns a value for each variable that the block uses without a default, and never sets."""
    used = re.findall(r"\$\{?([A-Za-z_]\w*)\b(?!:?[-+])", block)
    own = re.findall(r"(?<!\S)(\w+)(?:\+?=| in )", block)
    return {name: value_of_placeholder(name) for name in used if name not in own}


def imported(
    block: str, choice: str | None, variables: dict[str, str]
) -> tuple[Record | None, bool]:
    """Returns the record of the block's run file, and whether that file leaves a value open."""
    deployment = reader.from_text(block, choice=choice)
    notes = template.write(Path("run.toml"), {}, imported=deployment)
    server = tomlkit.parse(Path("run.toml").read_text()).unwrap()["server"]
    given = dict(variables)
    for name, why in re.findall(r"uses \$(\w+), which (.*); supply", "\n".join(notes)):
        if "placeholder" in why or "output" in why:
            given[name] = open_value(block, name, why)
    records = run_in_bash(server["command"], given | server.get("env", {}))
    if len(records) != 1:
        return None, False
    [(words, env)] = records
    # The run file holds a mask as its list of GPUs.
    gpus = server.get("gpus", 1)
    env["gpus"] = ",".join(map(str, gpus if isinstance(gpus, list) else range(gpus)))
    kept = {n: v for n, v in env.items() if n in variables or n not in given or n in deployment.env}
    return (words, kept), "${" in server["command"]


def open_value(block: str, name: str, why: str) -> str:
    """Returns what a user would export for an open value, from the line that the note names."""
    line = block.split("\n")[int(why.rpartition(" ")[2]) - 1 :]
    if "placeholder" in why and name.startswith("YOUR_"):
        return value_of_placeholder(name.removeprefix("YOUR_"))
    [(words, _)] = run_in_bash(f'{line[0]}\nvllm serve "${name}"', dict(os.environ))
    return words[-1]


def is_the_same(expected: Record, found: Record | None) -> bool:
    if found is None:
        return False
    env, ours = dict(expected[1]), dict(found[1])
    gpus, masks = ours.pop("gpus"), [env.pop(name) for name in MASKS if name in env]
    return (expected[0], env) == (found[0], ours) and (not masks or gpus in masks)


def is_patched_rightly(block: str, index: int, variables: dict[str, str]) -> bool:
    """Changes one value, removes one switch, adds a flag, and changes and adds a variable."""
    words, env = run_in_bash(block, variables)[index]
    new_words = list(words)
    is_plain = [not word.startswith("-") for word in [*words, "-", "-"]]
    once = [i for i, word in enumerate(words) if word.startswith("--") and words.count(word) == 1]
    if valued := [i for i in once if is_plain[i + 1] and not is_plain[i + 2]]:
        new_words[valued[-1] + 1] = "77"
    if switches := [i for i in once if not is_plain[i + 1] and "=" not in words[i]]:
        del new_words[switches[0]]
    new_words += ["--added", json.dumps({"it's": "$x y"})]
    own = [name for name in env if name not in {*variables, *MASKS}]
    new_env = env | dict.fromkeys([*own[:1], "ADDED"], "a b")
    origin = origins.read(Path("run.origin.json"))
    dialect = adapters.detect(words).dialect
    found = patch.patch_of(origin, dialect, Invocation(words, env), Invocation(new_words, new_env))
    Path("block").write_text(block)
    applied = subprocess.run([PATCH, "-sf", "block"], input=found.diff, text=True, check=False)
    after = run_in_bash(Path("block").read_text(), variables)
    return applied.returncode == 0 and after[index : index + 1] == [(new_words, new_env)]


def outcomes_of(block: str) -> list[str]:
    variables = values_for(block) | dict(os.environ)
    expected = run_in_bash(block, variables)
    if not expected:
        return ["WRONG: bash starts no server"]
    found = []
    for index, record in enumerate(expected):
        Path("run.origin.json").unlink(missing_ok=True)
        try:
            choice = str(index + 1) if len(expected) > 1 else None
            ours, is_open = imported(block, choice, variables)
        except InputError as error:
            return [f"WRONG: refused: {error}"]
        if not is_the_same(record, ours):
            return [f"WRONG: they differ: bash has {record}, and the run file {ours}"]
        found.append("right, with values left open" if is_open else "right")
        if Path("run.origin.json").exists():
            is_right = is_patched_rightly(block, index, variables)
            found.append("patched rightly" if is_right else "WRONG: the patch")
    return list(dict.fromkeys(found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", type=Path)
    blocks, counts = blocks_in(parser.parse_args().recipes), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        (stand_ins := Path(scratch, "bin")).mkdir()
        for program in ("env", "seq", "cat"):
            (stand_ins / program).symlink_to(shutil.which(program) or program)
        os.environ.clear()
        os.environ.update(PATH=str(stand_ins), HOME=scratch, HF_HUB_OFFLINE="1")
        for name, block in blocks:
            for outcome in outcomes_of(block):
                counts[": ".join(outcome.split(": ")[:2])] += 1
                if outcome.startswith("WRONG"):
                    print(f"{name}: {outcome}")
    print(f"{len(blocks)} launch blocks")
    for outcome, count in counts.most_common():
        print(f"{count:5} {outcome}")


if __name__ == "__main__":
    main()
