"""Tells what a script or a manifest starts, with real bash and PyYAML and none of our readers."""

import shlex
import shutil
import subprocess
from pathlib import Path

import yaml

_RECORD = r"""printf '%s\0' "${0##*/}" "$@" >"$HOME/words"; env -0 >"$HOME/variables" """
_DOCKER = r"""
variables=()
while [[ $1 != *image* ]]; do
    case $1 in
        -e | --env) [[ $2 == *=* ]] && variables+=("$2") || variables+=("$2=${!2}") ;;
        --env=*) variables+=("${1#--env=}") ;;
    esac
    shift
done
exec env -i HOME="$HOME" PATH="$PATH" "${variables[@]}" "${@:2}"
"""
_SRUN = 'while [[ $1 == -* || $1 == [0-9]* ]]; do shift; done; exec "$@"'
_NOT_THE_SERVERS = ("_", "SHLVL", "PWD", "OLDPWD", "HOME", "PATH")


def started_by(argv, variables=None):
    """Returns the words and variables that a stand-in for vLLM gets from this command."""
    home = Path("stand-ins").absolute()
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir()
    for name, text in {"vllm": _RECORD, "docker": _DOCKER, "srun": _SRUN}.items():
        (home / name).write_text(f"#!/bin/bash\n{text}\n")
        (home / name).chmod(0o755)
    for name in ("bash", "sh", "env", "tee", "mkdir", "seq", "cat", "nohup", "dirname"):
        (home / name).symlink_to(shutil.which(name))
    env = {"HOME": str(home), "PATH": str(home), **(variables or {})}
    subprocess.run(argv, env=env, check=True, capture_output=True, stdin=subprocess.DEVNULL)
    words, pairs = ((home / n).read_text().split("\0")[:-1] for n in ("words", "variables"))
    found = dict(pair.split("=", 1) for pair in pairs)
    return words, {n: v for n, v in found.items() if n not in _NOT_THE_SERVERS}


def started_by_file(path):
    if path.suffix == ".sh":
        return started_by(["bash", str(path)])
    document = yaml.safe_load(path.read_text())
    if "services" in document:
        return _of_a_service(document["services"]["llm"])
    while "containers" not in document:
        document = document.get("spec") or document["template"]
    container = document["containers"][0]
    env = {each["name"]: each.get("value", "") for each in container.get("env", [])}
    assert len(env) == len(container.get("env", []))
    return started_by([*container["command"], *container.get("args", [])], env)


def _of_a_service(service):
    def words(value):
        listed = value if isinstance(value, list) else shlex.split(value)
        return [w.replace("${MODEL:-org/model}", "org/model").replace("$$", "$") for w in listed]

    env = service.get("environment", {})
    env = dict(pair.split("=", 1) for pair in env) if isinstance(env, list) else env
    argv = [*words(service.get("entrypoint", "vllm serve")), *words(service["command"])]
    return started_by(argv, {name: str(value).replace("$$", "$") for name, value in env.items()})
