"""TunableOp's results, in a copy for each GPU."""

from collections.abc import Sequence
from pathlib import Path

from rocmtune.core.backends.export import Deployment, Pick, exported, file_at
from rocmtune.core.backends.tunableop import files
from rocmtune.core.backends.tunableop.files import Entry
from rocmtune.core.errors import InputError
from rocmtune.core.session.state import Session

CONSUMERS = ("tunableop",)
# A server may use GPUs that the session was not shown.
_GPUS_IN_A_NODE = 8


def results(session: Session, picks: Sequence[Pick], output: Path) -> Deployment:
    path, facts = file_at(output, "tunableop.csv"), picks[0].discovery.facts
    if "%d" in str(path):
        raise InputError(f"torch would put a GPU's number in place of the %d in {path}")
    entries = []
    for pick in reversed(picks):
        if pick.winner:
            op, _, signature = str(pick.discovery.spec["table"]).partition(",")
            time_ms = f"{pick.time_us_of(pick.winner) / 1000:.6g}"
            entries.append(Entry(op, signature, str(pick.winner.params["solution"]), time_ms))
    if path.is_file():
        earlier = files.read_results(path)
        if earlier.validators != facts["validators"]:
            raise InputError(f"{path} is not of this torch and GPU, and is not overwritten")
        ours = {pick.discovery.spec.get("table") for pick in picks}
        entries += [entry for entry in earlier.entries if entry.key not in ours]
    if facts["base"]:
        entries += files.read_results(Path(facts["base"])).entries
    text = files.as_text(facts["validators"], entries)
    gpus = max(_GPUS_IN_A_NODE, *(pick.discovery.facts.get("gpus", 0) for pick in picks))
    copies = [files.file_of_gpu(path, ordinal) for ordinal in range(gpus)]
    settings = {"ENABLED": 1, "TUNING": 0, "FILENAME": path}
    activation = [exported(f"PYTORCH_TUNABLEOP_{name}", value) for name, value in settings.items()]
    deployment = Deployment(dict.fromkeys([path, *copies], text), activation)
    deployment.reach = {pick.target.id: list for pick in picks if pick.winner}
    return deployment
