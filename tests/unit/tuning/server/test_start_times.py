"""A plan takes the start time from the operator, or else from a recent session like its own."""

from support.servers import command_of, launch_of, server_session
from support.simulated_server import NODE, figures

from rocmtune.core.session import database, places
from rocmtune.core.tuning.server import start_times


def remember(folder, command, starts_s):
    writer = server_session(folder, {"server": {"command": command}}, NODE)
    for start_s in starts_s:
        launch = launch_of(1, {4: figures(4, 1)}, "coarse")
        launch.start_s = start_s
        writer.save(launch)
    writer.close()
    places.remember(writer.session.folder)
    return writer.session.folder


def test_the_same_command_counts_before_the_same_model_and_other_models_do_not(tmp_path):
    run = command_of("vllm serve org/a").run
    remember(tmp_path / "other", "vllm serve org/b", [999])
    remember(tmp_path / "unstarted", "vllm serve org/a", [None])
    damaged = remember(tmp_path / "damaged", "vllm serve org/a", [1])
    (damaged / database.FILE_NAME).write_bytes(b"not a database" * 99)
    assert start_times.expected(run, None).basis.startswith("a guess")

    remember(tmp_path / "like", "vllm serve org/a --seed 1", [50])
    assert start_times.expected(run, None).start_s == 50

    same = remember(tmp_path / "same", "vllm serve org/a", [400, 70, 72])
    remember(tmp_path / "later", "vllm serve org/a --seed 2", [60])
    assert start_times.expected(run, None).text == f"1m12s, as measured in {same}"
    assert start_times.expected(run, 5).start_s == 5
