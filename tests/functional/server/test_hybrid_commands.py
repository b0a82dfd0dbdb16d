"""Server tuning with the estimator, through real commands and launches."""

import pytest
from support.consoles import opened, until
from support.estimates import TINY, folder_of
from support.servers import faulty_run, noted

from rocmtune.core.estimate import database
from rocmtune.tui.app import Console


async def test_the_model_alone_launches_nothing_and_the_same_session_is_then_measured(cli):
    path = faulty_run("--model", folder_of(TINY), space="max_seqs = [2]")
    cli.tune(path, "--evaluation", "model", "--system", "mi355x")
    assert not noted("launches") and cli.status()["state"] == "finished"
    assert {row["origin"] for row in cli.export("plan")} == {"modelled"}
    async with opened(Console(cli.load())) as pilot:
        await until(pilot, "modelled best: baseline, ~")

    cli.tune(path, "--evaluation", "hybrid")
    assert [trial.state for trial in cli.load().trials.values()] == ["complete"] * 2
    assert {row["origin"] for row in cli.export("trials")} == {"measured"}
    # These were a CPU's, whatever --system said.
    assert not database.usual_path().exists()


@pytest.mark.parametrize(
    ("config", "system", "cause"),
    [
        (TINY | {"model_type": "mamba"}, ["--system", "mi300x"], "'mamba' models are not known"),
        (TINY, [], "name the GPU to model with --system"),
    ],
)
def test_a_server_that_cannot_be_modelled_costs_no_launch(cli, config, system, cause):
    path = faulty_run("--model", folder_of(config))
    assert cause in cli.tune(path, "--evaluation", "hybrid", *system, code=2).stderr
    assert not noted("launches")
