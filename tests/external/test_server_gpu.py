"""What a server's launch asks of a real GPU's sensors."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.commands import ROCMTUNE, wait_for
from support.servers import faulty_run, noted

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def run_file():
    path = faulty_run("--fault", "gpu", space="max_seqs = [2]", search="release_timeout_s = 6")
    text = path.read_text().replace('"-I", "-S", ', "")
    path.write_text(text.replace("output_tokens = 4", "output_tokens = 600"))
    return path


def test_power_is_known_memory_comes_back_and_the_server_is_no_foreign_load(cli, run_file):
    Path("gate-open").touch()
    cli("tune", run_file, "--session", cli.session)
    launches = list(cli.load().launches.values())
    assert [(each.state, each.memory_returned) for each in launches] == [("complete", True)] * 2
    for [result] in (launch.results for launch in launches):
        found = result.metrics
        print(json.dumps(found))
        assert result.disturbance is None and 50 < found["power_w"] < 1500
        assert found["tokens_per_joule"] == found["output_tok_s"] / found["power_w"]
    assert noted("launches")[0]["env"]["CUDA_VISIBLE_DEVICES"]


def test_memory_that_stays_taken_stops_the_session_and_blames_no_trial(cli, run_file):
    command = [*ROCMTUNE, "tune", run_file, "--session", cli.session]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tuning:
        wait_for(Path("at-gate").exists)
        hold = "import torch; x = torch.empty(3 << 30, dtype=torch.uint8, device='cuda'); input()"
        with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE) as holder:
            readings = lambda: cli.load().readings[0]  # noqa: E731
            wait_for(lambda: readings()[-1].metrics["memory_used_bytes"] > 8 << 30)
            Path("gate-open").touch()
            assert "GPU memory has not come back" in tuning.communicate()[1]
            holder.communicate(b"\n")
    assert [trial.state for trial in cli.load().trials.values()] == ["complete"]
    cli("tune", run_file, "--session", cli.session)
