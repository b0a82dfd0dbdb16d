"""What people paste is read as it was meant, or is refused with its cause, and leaks no secret."""

import re
from pathlib import Path

import pytest
from support.paths import INPUTS

from rocmtune.core.errors import InputError
from rocmtune.core.serving import template
from rocmtune.core.serving.deployments import reader
from rocmtune.core.serving.run_config import describe

SERVE = "vllm serve org/m -tp 2"


@pytest.mark.parametrize(
    "text",
    [
        f"$ export A=1\n$ {SERVE}\nINFO Started server (pid 7)",
        f"\x1b[32mexport\x1b[0m A=1\n{SERVE}",
        f"root@node:/app# A=1 {SERVE}",
        f"Start it (once) like this:\n\n```bash\nA=1 {SERVE}\n```\nThat's all.",
        "A=1 vllm serve org/m \\ \n  # --enforce-eager \\\n  -tp 2 \\\n",
        "\ufeffexport A=1\rvllm\xa0serve org/m\r  -tp 2",
        f"sudo docker run --gpus all -p 8000:8000 -eA=1 --entrypoint '' image {SERVE}",
        "podman run -d -e A=1 vllm/vllm-openai-rocm:latest org/m -tp 2",
        "docker run -e A=1 --entrypoint vllm image serve org/m -tp 2",
        f"docker run -d --name c image sleep infinity\ndocker exec -e A=1 c bash -lc '{SERVE}'",
        f"srun -p gpu --gres=gpu:2 --export=ALL,A=1 apptainer exec --rocm x.sif {SERVE}",
        f"A=1 B=2 srun --export=A {SERVE}",
        f"sbatch -N 1 --wrap 'A=1 {SERVE}'",
        f"ssh -p 22 node 'A=1 {SERVE}'",
        f"while true; do A=1 timeout 1h {SERVE}; sleep 5; done",
        f"pip install vllm && pkill -f 'vllm serve'; A=1 {SERVE} & vllm bench serve --model m",
        f'start() {{ A=1 {SERVE}; }}\ncase "$1" in start) start ;; *) exit 1 ;; esac',
        f"kubectl apply -f - <<END\ncontainers:\n- args: [sh, -c, A=1 {SERVE}]\nEND",
        f"x-e: &e {{A: 1}}\nservices:\n  a:\n    environment: {{<<: *e}}\n    command: {SERVE}",
        "- name: llm\n  command: [vllm, serve, org/m, -tp, '2']\n  env: [{name: A, value: '1'}]",
        "containers:\n- command: [vllm, serve, org/m, -tp, 2]\n  env: [{name: A, value: 1}]",
    ],
)
def test_the_server_is_found(text):
    found = reader.from_text(text)
    assert (found.words, found.env) == (SERVE.split(), {"A": "1"})


def test_a_value_that_a_script_insists_on_is_left_open():
    found = reader.from_text('M=${M:-}\n[ -n "$M" ] || exit 1\nvllm serve "/models/$M"')
    assert found.open_values(*found.words) == {"M": "is not exported"}


def test_what_is_left_out_is_named():
    text = f"source venv/bin/activate\nVLLM_X=1\nmkdir logs\ndocker run i {SERVE} | tee log &"
    notes = "\n".join(reader.from_text(text).notes)
    for part in ("`docker run` is left out", "line 1: venv/bin/activate was not read", "VLLM_X"):
        assert part in notes
    assert "`mkdir` (line 3), `tee` (line 4)" in notes and "`|`, `&`" in notes


def test_a_file_that_a_source_names_is_read_beside_it():
    Path("app").mkdir()
    Path("app/.env").write_text("TP=2\n")
    Path("app/more.env").write_text("A='1'\n")
    Path("app/compose.yaml").write_text(
        "services:\n  a:\n    env_file: more.env\n    command: vllm serve org/m -tp ${TP}\n"
    )
    Path("app/serve.sh").write_text(f'set -a; . "$(dirname "$0")/more.env"; set +a\n{SERVE}\n')
    for name in ("compose.yaml", "serve.sh"):
        found = reader.from_file(Path("app", name))
        assert (found.words, found.env) == (SERVE.split(), {"A": "1"})


def test_one_of_several_servers_must_be_picked():
    text = "services:\n  a: {command: vllm serve a --api-key LEAK}\n  b: {command: vllm serve b}"
    with pytest.raises(InputError, match=r"1 or a, on line 2: vllm serve a --api-key \$\{API_KEY"):
        reader.from_text(text)
    assert [reader.from_text(text, choice=each).words[2] for each in ("b", "1")] == ["b", "a"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("echo a\nvllm serve 'org/m", "source, line 2: there is no closing '"),
        (f"if true; then\n{SERVE}", "this is not valid shell"),
        ("vllm serve m \u2013tp 2", "line 1: a word starts with \u2013"),
        ("services:\n  a: [\n", "not valid YAML"),
        ("args: [{{ .Values.model }}]", "helm template"),
        ("pip install vllm\n./start.sh", "only `pip` (line 1), `start.sh` (line 2)"),
        (f"FROM image\nCMD {SERVE}", "there is no command that starts"),
        ("", "there is no command that starts"),
        ("A=aa\n" + "A=$A$A\n" * 40, "more than the limit"),
        ("f() { f; }; f", "nested too deeply"),
    ],
)
def test_a_bad_source_is_explained(text, message):
    Path("source").write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        reader.from_file(Path("source"))


@pytest.mark.parametrize(
    "text",
    [
        f"docker login -u me -p LEAK1 && docker run -e HF_TOKEN=LEAK2 i {SERVE} --api-key=LEAK3",
        f"HF_TOKEN=${{HF_TOKEN:-LEAK1}} {SERVE} --api-key LE'AK'2 --x pg://u:LEAK3@h",
        f"MY_SECRET=LEAK1; export A=a-$MY_SECRET; {SERVE} --x $MY_SECRET",
        f"{SERVE} & curl -H 'Authorization: Bearer LEAK2' localhost",
        f'FLAGS="--api-key LEAK1 --max-num-seqs 8"\n{SERVE} $FLAGS # token=LEAK2',
        f"containers: [{{args: [sh, -c, '{SERVE}'], env: [{{name: HF_TOKEN, value: LEAK1}}]}}]",
        f"services: {{a: {{command: {SERVE}, environment: [HF_TOKEN=LEAK1, 'U=s3://u:LEAK2@h']}}}}",
        "args:\n- vllm\n- serve\n- org/m\n- --hf-token\n- LEAK1",
    ],
)
def test_no_secret_is_written_or_shown(text):
    notes = template.write(Path("run.toml"), {}, imported=reader.from_text(f"# A\n{text}"))
    written = [Path(name).read_text() for name in ("run.toml", "run.origin.json")]
    assert not re.findall(r".{0,40}(?:LEAK|AK'2)", " ".join([*notes, *written]))


def test_a_run_file_works_without_its_origin_and_refuses_a_damaged_one():
    template.write(Path("run.toml"), {}, imported=reader.from_file(INPUTS / "serve.sh"))
    assert describe(Path("run.toml"), {}).run.origin.name == "serve.sh"
    assert describe(Path("run.toml"), {"server": {"command": SERVE}}).run.origin is None
    Path("run.origin.json").write_text("{}")
    with pytest.raises(InputError, match=r"run\.origin\.json is damaged"):
        describe(Path("run.toml"), {})
    Path("run.origin.json").unlink()
    assert "cannot be given as a patch" in " ".join(describe(Path("run.toml"), {}).notes)
