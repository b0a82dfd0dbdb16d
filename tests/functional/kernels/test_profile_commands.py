"""`probe`, `profile` and `queue` on this machine, and tuning from a trace."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest
from support.commands import rows_of
from support.server_steps import MOE, decoding, experts, model_pass
from support.traces import Kineto, calls_by_shape, queue

from rocmtune.sample_sessions import DEMO_INPUT


def test_probe_profile_queue_and_tune_on_this_machine(cli):
    script = DEMO_INPUT.with_name("transformer.py")
    probe = json.loads(cli("probe", "--device", "cpu", "--json").stdout)
    assert probe["flops"]["bf16"]["layer"] == "library"
    assert set(probe["streams"]) == {"read", "copy"}
    assert json.loads(cli("probe", "--device", "cpu", "--json").stdout) == probe

    cli("profile", "--skip", "1", "--steps", "2", "--", sys.executable, script)
    report = json.loads(cli("queue", "trace.json.gz", "--json", "--min-share", "0").stdout)
    assert (report["steps"], report["roof"]["bandwidth"]["layer"]) == (2, "probe")
    assert sum(row["share"] for row in report["rows"]) == pytest.approx(1)
    assert calls_by_shape(report)["32x1792x256 bf16"][0] == 4
    shapes = rows_of(cli("shapes", "trace.json.gz", "--min-share", "0").stdout)
    assert Counter(shape["family"] for shape in shapes) == {"gemm": 9, "attention": 2}

    tuned = cli.tune("trace.json.gz", "--trials", "2", "--min-share", "0")
    assert "of the profiled time can be tuned, in 11 targets" in tuned.stderr
    assert "fuse it with its neighbours" in tuned.stdout
    assert "projected saving" in tuned.stdout
    assert {row["roof_layer"] for row in cli.export("best")} <= {"library", ""}


def test_a_training_step_includes_its_loss_and_its_backward_pass(cli):
    program = """
import torch
torch.nn.Identity()(1)
model, loss = torch.nn.Linear(64, 32, bias=False), torch.nn.MSELoss()
for _ in range(9):
    loss(model(torch.randn(8, 64)), torch.zeros(8, 32)).backward()
"""
    cli("profile", "--skip", "2", "--steps", "3", "--", sys.executable, "-c", program)
    report = queue("trace.json.gz", min_share=0)
    gemms = {row["shape"]: row["calls"] for row in report["rows"] if row["kind"] == "gemm"}
    assert (report["steps"], gemms) == (3, {"8x32x64 fp32": 3, "32x64x8 fp32": 3})


def test_a_trace_from_elsewhere_is_tuned_without_a_projection(cli):
    trace = Kineto().linear(4, 32, 64, {"gemm": 5}).linear(8, 32, 64, {"gemm": 50})
    tuned = cli.tune(trace.write(cli.folder / "trace.json"), "--trials", "2")
    assert [row["M"] for row in cli.export("best")] == ["8", "4"]
    assert "no projection, as the profile is from MI300X" in tuned.stdout
    assert cli.status()["saving_per_step_us"] is None


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        (["ls"], 2, "give a Python command"),
        ([sys.executable, "absent.py"], 2, "absent.py: no such script"),
        ([sys.executable, "-c", "raise SystemExit(3)"], 1, "exited with status 3"),
    ],
)
def test_a_failed_recording_leaves_the_earlier_trace(cli, command, code, message):
    Path("trace.json.gz").write_text("earlier")
    assert message in cli("profile", "--", *command, code=code).stderr
    assert [path.read_text() for path in cli.folder.glob("*trace*")] == ["earlier"]


def test_without_a_roof_no_saving_is_promised(cli):
    Kineto().step(decoding(4)).replay(*model_pass(experts())).write(cli.folder / "trace.json")
    trace = json.loads((cli.folder / "trace.json").read_text())
    trace["deviceProperties"][0] |= {"name": "An unknown GPU", "numSms": 7}
    (cli.folder / "trace.json").write_text(json.dumps(trace))
    (cli.folder / "config.json").write_text(json.dumps(MOE))
    queue = "queue", "trace.json", "--model", "config.json", "--stack", "builtin"
    text, report = cli(*queue).stdout, json.loads(cli(*queue, "--json").stdout)
    assert report["tunable_share"] > 0 and report["recoverable_share"] is None
    for category in report["categories"]:
        assert category["recoverable"] == (None if category["tunable"] else 0)
    assert "how much tuning could give back is unknown" in text
    assert next(line for line in text.splitlines() if line.startswith("moe ")).endswith("N/A")


def test_a_servers_trace_is_ranked_and_tuned_with_its_model(cli):
    Kineto().step(decoding(4)).replay(*model_pass(experts())).write(cli.folder / "trace.json")
    (cli.folder / "config.json").write_text(json.dumps(MOE))
    model = "trace.json", "--model", "config.json", "--stack", "builtin"
    text = cli("queue", *model).stdout
    assert text.index("category") < text.index("could give back at most") < text.index("priority")
    assert "(a) The cost assumes that tokens pick their experts uniformly" in text
    rows = json.loads(cli("queue", *model, "--tp", "2", "--json").stdout)["rows"]
    assert rows[0]["target"]["N"] == 128
    assert "moe,4,256,512,bf16" in cli("shapes", *model).stdout
    assert "needs --model" in cli("queue", "trace.json", "--tp", "2", code=2).stderr

    cli.tune(*model, "--trials", "1", "--min-share", "20%")
    target, attention = cli.load().targets.values()
    assert attention.family == "attention"
    assert (target.name, target.profiled_us) == ("moe 4x256x512 2/8 bf16", 200)
