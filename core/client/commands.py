"""What an operator can ask of a session. These cross the socket as one line of JSON."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter

from rocmtune.core.errors import error_for
from rocmtune.core.serving.bench_results import Sweep
from rocmtune.core.session.optimization import PhaseName
from rocmtune.core.session.records import Profile, Target, Verb


@dataclass(frozen=True)
class Control:
    """On the trial, else the rule (within the target), else the target, else the session."""

    verb: Verb
    trial_id: int | None = None
    target_id: int | None = None
    rule: str | None = None
    kind: Literal["control"] = "control"


@dataclass(frozen=True)
class Batch:
    """Carried out, and undone, as one."""

    controls: list[Control]
    kind: Literal["batch"] = "batch"


@dataclass(frozen=True)
class Undo:
    kind: Literal["undo"] = "undo"


@dataclass(frozen=True)
class Stop:
    kind: Literal["stop"] = "stop"


@dataclass(frozen=True)
class Extend:
    """What a `tune` command asks for: its targets, and the options that were given."""

    inputs: list[str] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    overrides: dict[str, Any] = field(default_factory=dict)
    profile: Profile | None = None
    bundle_output: str | None = None
    secret_values: dict[str, str] = field(default_factory=dict, repr=False)
    """What was withheld from a server's description. The engine keeps it in memory alone."""
    kind: Literal["extend"] = "extend"


@dataclass(frozen=True)
class Edit:
    """Queues a copy of a server trial, with these settings changed."""

    trial_id: int
    settings: dict[str, str]
    kind: Literal["edit"] = "edit"


@dataclass(frozen=True)
class Retry:
    """Queues a failed trial again."""

    trial_id: int
    kind: Literal["retry"] = "retry"


@dataclass(frozen=True)
class Import:
    sweeps: list[Sweep]
    kind: Literal["import"] = "import"


@dataclass(frozen=True)
class Steer:
    """With no phase, it is about the one under way."""

    verb: Literal["skip", "redo"]
    phase: PhaseName | None = None
    kind: Literal["steer"] = "steer"


StoreCommand = Control | Batch | Undo | Edit | Retry | Import | Steer
"""Those that change only the store, and so need no engine."""

Command = StoreCommand | Stop | Extend


@dataclass(frozen=True)
class CommandReply:
    text: str
    exit_code: int = 0

    def unwrap(self) -> str:
        if self.exit_code:
            raise error_for(self.text, self.exit_code)
        return self.text


# Built on first use, since most commands never send one.
COMMANDS: TypeAdapter[Command] = TypeAdapter(
    Annotated[Command, Field(discriminator="kind")], config=ConfigDict(defer_build=True)
)
REPLIES = TypeAdapter(CommandReply)
