from pathlib import Path

from support.traces import Kineto

from rocmtune.core.io import progress
from rocmtune.core.profiles.readers import read_traces


def test_the_files_of_a_trace_are_one_task_that_ends_at_their_size_on_disk():
    trace = Kineto()
    for _ in range(2000):
        trace.linear(64, 512, 512, {"gemm": 9.0})
    paths = [trace.write(Path(name)) for name in ("rank0.json", "rank1.json.gz")]
    heard = []
    with progress.listening(lambda task: heard.append((task.text, task.done, task.total))):
        read_traces(paths)
    size = sum(path.stat().st_size for path in paths)
    assert [heard[0], heard[-1]] == [("Reading 2 trace files", done, size) for done in (0, size)]
    assert len(set(heard)) > 4 and heard == sorted(heard)
    count = len(heard)
    read_traces(paths)
    assert len(heard) == count
