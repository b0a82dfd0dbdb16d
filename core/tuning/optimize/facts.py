"""Defines what each phase leaves for later phases, and for itself after a restart.

The store keeps a phase's facts as one JSON object, which has only those that are known so far.
"""

from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict

from rocmtune.core.session.optimization import Phase, PhaseName
from rocmtune.core.session.records import Params
from rocmtune.core.session.routing import Routing
from rocmtune.core.session.state import Session

_Facts = TypeVar("_Facts", bound="PhaseFacts")


class PhaseFacts(BaseModel):
    """This is a typed, read-only view of `Phase.facts`. A fact not stored has its default."""

    model_config = ConfigDict(frozen=True, defer_build=True)
    PHASE: ClassVar[PhaseName]

    @classmethod
    def of(cls: type[_Facts], session: Session) -> _Facts:
        """Returns the facts of this model's phase, or the defaults if the session lacks it."""
        phase = session.phases.get(cls.PHASE)
        return cls.model_validate(phase.facts if phase else {})

    def as_stored(self) -> dict[str, Any]:
        """Returns the facts that were given, without the defaults of the others."""
        return self.model_dump(mode="json", exclude_unset=True)

    def add_to(self, phase: Phase) -> None:
        """Adds the facts that were given to those of the phase. The caller saves the phase."""
        phase.facts |= self.as_stored()

    def remove_from(self, phase: Phase) -> None:
        """Takes the facts that were given out of the phase. The caller saves the phase."""
        for name in self.model_fields_set:
            phase.facts.pop(name, None)


class SettingsFacts(PhaseFacts):
    """These facts describe the search's leader, which is the baseline if no trial beat that."""

    PHASE = "settings"
    chooses_evaluation: bool = False
    """The operator has named no evaluation, and the session has yet to choose one."""
    load: float | None = None
    """The leader is best at this load, and is profiled at it."""
    loads: list[float] | None = None
    """Changes are verified at these loads. They are None until the leader is proposed."""
    gain: float | None = None
    """This is the leader's ratio to the baseline in the search, which is only a projection."""


class ProfileFacts(PhaseFacts):
    """These facts describe the profile, from which the kernels phase chooses what to tune."""

    PHASE = "profile"
    busy_share_with_graphs: float | None = None
    """This is the first launch's busy share, if the server is profiled again without graphs."""
    capture_folder: str | None = None
    """The profiler puts graph captures here. Once this is known, a restart needs no launch."""
    problem: str | None = None
    """This says what went wrong in the recording, if anything did."""
    routing: tuple[Routing, ...] = ()
    """The steps took their experts in this way, if the server could tell."""
    inputs: list[str] = []
    """These are the traces and lists of shapes to tune, within the profile's folder."""
    uses_the_api: bool = False
    """This is true if the server's log shows that it calls rocmtune's own kernels."""
    hidden_by_graphs: list[str] = []
    """Where the GPU mostly waits for the host, launching these specs costs the host nothing."""
    busy_share: float = 1.0
    """The GPU ran kernels in this share of the recorded time."""
    recoverable_share: float | None = None
    """Tuning could save at most this share. It is None if some shapes' time is not known."""
    load: float | None = None
    """The server was profiled at this load."""


class KernelsFacts(PhaseFacts):
    """These facts describe the tuning of kernels, whose results are in a session of their own."""

    PHASE = "kernels"
    variables: Params | None = None
    """Kernels are timed under these variables of the server. They are None until that begins."""
    has_proposed: bool = False
    """This is true once the winners have been turned into changes."""


class VerifyFacts(PhaseFacts):
    """These facts keep the verification the same across restarts."""

    PHASE = "verify"
    holds_for: dict[str, str] | None = None
    """The launches ran on this hardware and software, as `setup_check.facts` gives them."""
    live_ratios: dict[int, list[float]] = {}
    """By change, these compare a running server with it and without it. See `live_tables`."""
    groups: list[tuple[int, ...]] | None = None
    """Each group holds the ids of changes that are timed as one."""
    loads: list[float] | None = None
    """The audits have found these loads, since no list and no search of settings gave any."""


class BundleFacts(PhaseFacts):
    """These facts say what is still to be done with the bundle."""

    PHASE = "bundle"
    output: str | None = None
    """`-o` has asked for a copy of the bundle in this folder, which has yet to be written."""
