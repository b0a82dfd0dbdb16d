"""The commands that an operator can give a session. Each crosses the socket as a line of JSON."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter

from rocmtune.core.errors import error_for
from rocmtune.core.serving.bench_results import Sweep
from rocmtune.core.session.optimization import PhaseName
from rocmtune.core.session.records import Profile, Target, Verb


@dataclass(frozen=True)
class Control:
    """Pauses, prunes or pins something, or lifts such a mark.

    Its subject is the trial, else the rule (within the target), else the target, else the session.
    """

    verb: Verb
    trial_id: int | None = None
    target_id: int | None = None
    rule: str | None = None
    kind: Literal["control"] = "control"


@dataclass(frozen=True)
class Batch:
    """Applies several controls, which one `Undo` takes back together."""

    controls: list[Control]
    kind: Literal["batch"] = "batch"


@dataclass(frozen=True)
class Undo:
    """Takes back the latest control."""

    kind: Literal["undo"] = "undo"


@dataclass(frozen=True)
class Stop:
    """Ends the engine, so that the session can be carried on later."""

    kind: Literal["stop"] = "stop"


@dataclass(frozen=True)
class Extend:
    """Gives a session the targets and the options of a `tune` command."""

    inputs: list[str] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    overrides: dict[str, Any] = field(default_factory=dict)
    profile: Profile | None = None
    bundle_output: str | None = None
    secret_values: dict[str, str] = field(default_factory=dict, repr=False)
    """These were withheld from a server's description. The engine keeps them in memory alone."""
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
    """Adds results that were measured elsewhere to a server's session."""

    sweeps: list[Sweep]
    kind: Literal["import"] = "import"


@dataclass(frozen=True)
class Steer:
    """Skips or repeats a phase, which by default is the one under way."""

    verb: Literal["skip", "redo"]
    phase: PhaseName | None = None
    kind: Literal["steer"] = "steer"


StoreCommand = Control | Batch | Undo | Edit | Retry | Import | Steer
"""These commands change only the store, and so need no engine."""

Command = StoreCommand | Stop | Extend


@dataclass(frozen=True)
class CommandReply:
    """A reply holds the message for the operator, which is an error if it has an exit code."""

    text: str
    exit_code: int = 0

    def unwrap(self) -> str:
        """Returns the message, or raises it if it is an error."""
        if self.exit_code:
            raise error_for(self.text, self.exit_code)
        return self.text


# Built on first use, since most commands never send one.
COMMANDS: TypeAdapter[Command] = TypeAdapter(
    Annotated[Command, Field(discriminator="kind")], config=ConfigDict(defer_build=True)
)
REPLIES = TypeAdapter(CommandReply)
