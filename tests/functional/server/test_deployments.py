"""A script or a manifest is imported as it would run, and its patch changes just what was tuned."""

import json
import subprocess
from pathlib import Path

import pytest
from support.deployments import started_by, started_by_file
from support.paths import INPUTS
from support.servers import FAULTY, server_session

from rocmtune.core.serving import template
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.deployments import patch, reader
from rocmtune.core.serving.run_config import describe
from rocmtune.core.session.records import Trial

FLAGS = "--tensor-parallel-size 8 --max-num-seqs 64 --enforce-eager"
WORDS = ["vllm", "serve", "org/model", *FLAGS.split()]
ENV = {"VLLM_ROCM_USE_AITER": "0", "NCCL_MIN_NCHANNELS": "112"}
PAIRS = "VLLM_ROCM_USE_AITER=0 NCCL_MIN_NCHANNELS=112"
AWKWARD = json.dumps({"it's": "$HOME #1: `x` \\"})

SOURCES = {
    **{
        name: (INPUTS / name).read_text()
        for name in ("serve.sh", "compose.yaml", "deployment.yaml")
    },
    "one line.sh": f"{PAIRS} nohup vllm serve org/model {FLAGS} >log 2>&1",
    "env.sh": f"exec env {PAIRS} vllm serve org/model {FLAGS}\n",
    "string.sh": f'export {PAIRS}\nFLAGS="{FLAGS}"\nvllm serve org/model $FLAGS\n',
    "array.sh": f"""
        export {PAIRS}
        args=(
            --tensor-parallel-size $((2 * 4))  # a whole node
            --max-num-seqs 64
        )
        if [[ ${{GRAPHS:-0}} != 1 ]]; then args+=(--enforce-eager); fi
        serve() {{ local model=$1; shift; vllm serve "$model" "${{args[@]}}" "$@"; }}
        serve org/model
    """,
    "docker.sh": f"""
        export NOT_PASSED_ON=1 NCCL_MIN_NCHANNELS=112
        docker run -it --rm --device /dev/kfd -v /data:/data \\
            -e VLLM_ROCM_USE_AITER=0 \\
            -e NCCL_MIN_NCHANNELS \\
            an/image vllm serve org/model {FLAGS}
    """,
    "single.sh": f"docker run --env=VLLM_ROCM_USE_AITER=0 image bash -c "
    f"'NCCL_MIN_NCHANNELS=112 vllm serve org/model {FLAGS}'\n",
    "double.sh": f'M=org/model\nsrun -N1 bash -c "export {PAIRS} && \\\n  vllm serve $M {FLAGS}"\n',
    "heredoc.sh": f"bash <<END\nexport {PAIRS}\nvllm serve org/model {FLAGS}\nEND\n",
    "list.yaml": f"""
        services:
          llm:
            entrypoint: [vllm, serve]
            command: {json.dumps(WORDS[2:])}
            environment:
              - VLLM_ROCM_USE_AITER=0
              - NCCL_MIN_NCHANNELS=112
    """,
    "plain.yaml": f"""
        services:
          llm:
            entrypoint: env
            command: {PAIRS} vllm serve org/model {FLAGS}
    """,
    "block.yaml": f"""
        containers:
        - command: ["sh", "-c"]
          args:
          - |
            export {PAIRS}
            vllm serve org/model \\
              {FLAGS}
    """,
    "quoted.yaml": f"""
        containers:
        - name: llm
          command: ["sh", "-c", "{PAIRS} vllm serve org/model {FLAGS}"]
    """,
    "pod.json": json.dumps(
        {
            "containers": [
                {"command": WORDS, "env": [{"name": n, "value": v} for n, v in ENV.items()]}
            ]
        },
        indent=2,
    ),
}


def patch_for(path, params, choice=None):
    """Imports a file as `init` does, and returns the run's command with its patch."""
    template.write(Path("run.toml"), {}, imported=reader.from_file(path, choice=choice))
    command = ServerCommand(describe(Path("run.toml"), {}).run)
    sides = command.deployed({}), command.deployed(params)
    return command, patch.patch_of(command.run.origin, command.dialect, *sides)


def apply(diff, path, *options):
    command = ["patch", "--force", "--binary", *options, str(path)]
    subprocess.run(command, input=diff.encode(), check=True, capture_output=True)


@pytest.mark.parametrize("name", SOURCES)
def test_a_source_is_imported_as_it_runs_and_is_patched_in_its_own_form(name):
    (path := Path(name)).write_text(SOURCES[name])
    assert started_by_file(path) == (WORDS, ENV)
    params = {"--max-num-seqs": 128, "--enforce-eager": False, "--compilation-config": AWKWARD}
    params |= {"VLLM_ROCM_USE_AITER": 1, "VLLM_ADDED": AWKWARD}
    command, found = patch_for(path, params)
    assert (list(command.run.command), command.run.env) == (WORDS, ENV)

    assert found.remarks == []
    apply(found.diff, path)
    assert started_by_file(path) == (
        [*WORDS[:6], "128", "--compilation-config", AWKWARD],
        ENV | {"VLLM_ROCM_USE_AITER": "1", "VLLM_ADDED": AWKWARD},
    )
    apply(found.diff, path, "--reverse")
    assert path.read_text() == SOURCES[name]


@pytest.mark.parametrize("name", sorted(SOURCES.keys() - {"pod.json"}))
def test_a_patch_takes_a_variable_away(name):
    (path := Path(name)).write_text(SOURCES[name])
    apply(patch_for(path, {"VLLM_ROCM_USE_AITER": "default"})[1].diff, path)
    assert started_by_file(path) == (WORDS, {"NCCL_MIN_NCHANNELS": "112"})


@pytest.mark.parametrize("others", [[], ["--block-size", "16"]])
def test_a_list_in_brackets_can_lose_its_first_items(others):
    container = {"command": WORDS[:3], "args": ["--max-num-seqs", "64", *others]}
    (path := Path("pod.json")).write_text(json.dumps({"containers": [container]}))
    apply(patch_for(path, {"--max-num-seqs": "default", "--seed": 1})[1].diff, path)
    assert started_by_file(path)[0] == [*WORDS[:3], *others, "--seed", "1"]


def test_a_patch_keeps_line_ends_and_finds_lines_that_have_moved():
    (path := Path("serve.sh")).write_bytes(SOURCES["serve.sh"].replace("\n", "\r\n").encode())
    before, found = path.read_bytes(), patch_for(path, {"--block-size": 32})[1]
    path.write_bytes(b"# A new line.\r\n" + before)
    apply(found.diff, path)
    added = before.replace(b"eager \\\r\n", b"eager \\\r\n    --block-size 32 \\\r\n")
    assert path.read_bytes() == b"# A new line.\r\n" + added


def test_what_two_servers_share_is_overridden_for_the_chosen_one_alone():
    (path := Path("two.sh")).write_text(
        "export VLLM_ROCM_USE_AITER=0\nCOMMON='--max-num-seqs 64 --enforce-eager'\n"
        "vllm serve org/first $COMMON &\nvllm serve org/second $COMMON\n"
    )
    params = {"--max-num-seqs": 8, "VLLM_ROCM_USE_AITER": 1, "--enforce-eager": False}
    found = patch_for(path, params, choice="2")[1]
    assert found.diff.splitlines()[3:] == [
        "-vllm serve org/second $COMMON",
        "+VLLM_ROCM_USE_AITER=1 vllm serve org/second $COMMON --max-num-seqs 8",
    ]
    assert found.remarks == [
        "BY HAND, as the source has no place for it: take --enforce-eager away."
    ]


def test_a_variable_from_a_config_map_gets_a_value_of_its_own():
    text = SOURCES["deployment.yaml"].replace(
        'value: "0"', "valueFrom:\n                configMapKeyRef: {name: knobs, key: aiter}"
    )
    config_map = "kind: ConfigMap\nmetadata: {name: knobs}\ndata: {aiter: '0'}\n---\n"
    (path := Path("both.yaml")).write_text(config_map + text)
    command, found = patch_for(path, {"VLLM_ROCM_USE_AITER": 1})
    apply(found.diff, path)
    assert command.run.env == ENV
    assert path.read_text() == config_map + SOURCES["deployment.yaml"].replace('"0"', '"1"')


def test_what_a_script_leaves_open_stays_open_and_nothing_is_run(cli, monkeypatch):
    Path("serve.sh").write_text(
        "touch ran; export HIP_VISIBLE_DEVICES=$GPUS; MODEL=$1; "
        "export VLLM_HOST_IP=$(touch ran; hostname -i)\ncd /no/such/folder\n"
        'vllm serve "$MODEL" -tp $TP --served-model-name <your name> $MORE > ran\n'
    )
    said = cli("init", "--from-file", "serve.sh").stderr
    assert not Path("ran").exists()
    assert (
        "$MODEL, which is an argument of the script on line 1" in said
        and "`touch` (line 1)" in said
    )
    assert "there is no folder /no/such/folder;" in said
    Path("run.toml").write_text(Path("run.toml").read_text().replace("/no/such/folder", "."))
    assert "uses $MODEL, which is not" in cli("tune", "run.toml", "--dry-run", code=2).stderr

    values = {
        "MODEL": "my model",
        "GPUS": "4,5",
        "TP": "2",
        "YOUR_NAME": "n",
        "MORE": "--a 1",
        "VLLM_HOST_IP": "h",
    }
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    found = describe(Path("run.toml"), {})
    assert found.run.command[2:] == ("my model", "-tp", "2", "--served-model-name", "n", "--a", "1")
    assert (found.run.env, found.gpus) == ({"VLLM_HOST_IP": "h"}, [4, 5])


@pytest.mark.parametrize("quoting", ["plain", "nested"])
def test_a_script_that_bash_expands_gives_bashs_words(quoting):
    text = r"""
        NAME=org/Model-FP8; SIZES=$(seq -s, 1 3); EMPTY=; unset GONE
        case $NAME in *FP8) KV=fp8 ;; *) KV=auto ;; esac
        for n in 1 2; do LIST+=" $n"; done
        export VLLM_X="${EMPTY:-a b}${GONE:+no}" VLLM_Y=$'a\tb'
        vllm serve "$NAME" --name ${NAME##*/} --kv=$KV --list $LIST {3..4} $EMPTY "$EMPTY" \
            --json '{"sizes":['"$SIZES"']}' --half $(( ${#NAME} / 2 )) a\ b"#"c # a comment
    """
    text = text if quoting == "plain" else f"cat <<'END' | bash\n{text}\nEND"
    found = reader.from_text(text)
    assert (found.words, found.env) == started_by(["bash", "-c", text])


def test_a_tuned_script_comes_back_as_a_patch_without_its_secrets(cli, monkeypatch):
    source = (
        "export HF_TOKEN=LEAK1aaaa\nDB_PASSWORD='LEAK2 aaaa'\necho LEAK3\n"
        f"{' '.join(FAULTY)} \\\n  --api-key LEAK4 \\\n  --token-ms 8 \\\n"
        '  --idle "x$DB_PASSWORD"\n'
    )
    Path("start.sh").write_text(source)
    options = ["--framework", "vllm", "--isl", 21, "--osl", 4, "--concurrency", 2]
    said = cli("init", "--from-file", "start.sh", *options, "--space", "--token-ms=1").stderr
    assert "export HF_TOKEN, DB_PASSWORD, API_KEY before" in said
    monkeypatch.setenv("DB_PASSWORD", "LEAK2 aaaa")
    writer = server_session(cli.session, {}, path=Path("run.toml"))
    trial = Trial(target_id=1, provider="vllm", params={"--token-ms": 1}, state="complete")
    writer.session.trials[1].state = "complete"
    writer.save(writer.session.trials[1], trial)
    writer.close()

    Path("run.origin.json").rename("origin")  # The session has its own copy.
    export = "export", cli.session, "--format", "script", "--trial", 2, "-o"
    assert "start.sh is an input" in cli(*export, "start.sh", code=2).stderr
    assert "export HF_TOKEN, DB_PASSWORD, API_KEY before it runs" in cli(*export, "serve.sh").stderr
    files = [
        *cli.session.glob("session.db*"),
        *map(Path, ("origin", "run.toml", "serve.sh", "serve.patch")),
    ]
    assert not [file for file in files if b"LEAK" in file.read_bytes()]
    apply(Path("serve.patch").read_text(), Path("start.sh"))
    assert Path("start.sh").read_text() == source.replace("--token-ms 8", "--token-ms 1")
    assert (
        "nothing to change" in cli("export", cli.session, "--format", "patch", "--trial", 1).stdout
    )


def test_a_dry_run_says_why_a_listed_value_is_not_tried(cli):
    command = "vllm serve org/m --speculative-config.method mtp"
    plan = cli("tune", "--command", command, "--space", "speculative=off", "--dry-run")
    assert "speculative=off is not tried" in plan.stderr


def test_a_script_starts_its_server_where_the_folder_of_the_tuning_is_gone(cli, monkeypatch):
    Path("gone").mkdir()
    with monkeypatch.context() as patched:
        patched.chdir("gone")
        writer = server_session(cli.session, {"server": {"command": "echo started {port}"}})
    writer.session.trials[1].state = "complete"
    writer.save(writer.session.trials[1])
    writer.close()
    Path("gone").rmdir()
    cli("export", cli.session, "--format", "script", "--trial", 1, "-o", "serve.sh")
    done = subprocess.run(["./serve.sh"], capture_output=True, text=True, check=True)
    assert done.stdout == "started 8000\n" and "relative paths now start" in done.stderr
