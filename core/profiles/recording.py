"""Records a Python program with PyTorch's profiler, in the program's own interpreter."""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.hardware import host
from rocmtune.core.io import files
from rocmtune.core.session.outputs import TRACE, check_output

_RECORDER = Path(__file__).with_name("recorder.py")


def record(command: Sequence[str], output: Path, skip: int, steps: int | None) -> list[str]:
    """Runs the program and saves its trace. Returns a note if an earlier file had to make way."""
    interpreter, *arguments = command
    if not re.fullmatch(r"python[\d.]*", Path(interpreter).name) or not arguments:
        raise InputError(
            "give a Python command, as in `rocmtune profile -- python script.py`; "
            "record other programs with `rocprofv3 --kernel-trace`"
        )
    flags = []
    while arguments and re.fullmatch(r"-[uBOEsSI]+", arguments[0]):
        flags.append(arguments.pop(0))
    if not arguments or (
        not (arguments[0] in ("-m", "-c") and arguments[1:]) and not Path(arguments[0]).is_file()
    ):
        raise InputError(
            f"{' '.join(arguments[:1])}: no such script; give one, -m MODULE or -c CODE"
        )

    check_output(output, TRACE, [Path(arguments[0])])
    files.make_folder(output.parent)
    # Through -c, so that this folder's modules are not on the program's path.
    start = f"import runpy; runpy.run_path({str(_RECORDER)!r}, run_name='__main__')"
    with files.drafting(output) as draft:
        request = {"output": str(draft), "skip": skip, "steps": steps, "cpu": host.cpu_name()}
        program = [interpreter, *flags, "-c", start, json.dumps(request), *arguments]
        try:
            status = subprocess.run(program, stdout=sys.stderr).returncode
        except FileNotFoundError as error:
            raise InputError(f"cannot run {interpreter}: {error.strerror}") from error
        if status != 0:
            raise RocmtuneError(f"the program exited with status {status}; no trace was kept")
        if not draft.exists():
            raise RocmtuneError(
                f"nothing was recorded: the program ended before step {skip + 1}, "
                "where each call of its model (a torch.nn.Module) begins a step"
            )
        return files.save_draft(draft, output)
