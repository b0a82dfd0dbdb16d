"""What each phase leaves for later phases, and for itself after a restart.

The store keeps a phase's facts as one JSON object, which has only those that are known so far.
"""

from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict

from rocmtune.core.session.optimization import Phase, PhaseName
from rocmtune.core.session.records import Params
from rocmtune.core.session.state import Session

_Facts = TypeVar("_Facts", bound="PhaseFacts")


class PhaseFacts(BaseModel):
    """A typed, read-only view of `Phase.facts`. A fact that is not stored has its default."""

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
    """The facts of the search of settings. Its leader is the baseline if no trial beat that."""

    PHASE = "settings"
    chooses_evaluation: bool = False
    """Whether the session has yet to choose its evaluation, as the operator has named none."""
    load: float | None = None
    """The load at which the leader is best, and at which it is profiled."""
    loads: list[float] | None = None
    """The loads at which changes are verified. They are None until the leader is proposed."""
    gain: float | None = None
    """The leader's ratio to the baseline in the search, which is only a projection."""


class ProfileFacts(PhaseFacts):
    """The facts of the profile, from which the kernels phase chooses what to tune."""

    PHASE = "profile"
    busy_share_with_graphs: float | None = None
    """The busy share of the first launch, if the server is profiled again without graphs."""
    capture_folder: str | None = None
    """The profiler's folder for graph captures. Once it is known, a restart needs no launch."""
    problem: str | None = None
    """What went wrong in the recording, if anything did."""
    inputs: list[str] = []
    """The traces and lists of shapes to tune, within the profile's folder."""
    uses_the_api: bool = False
    """Whether the server's log shows that it calls rocmtune's own kernels."""
    hidden_by_graphs: list[str] = []
    """Where the GPU mostly waits for the host, the specs whose launches cost the host nothing."""
    busy_share: float = 1.0
    """The share of the recorded time in which the GPU ran kernels."""
    recoverable_share: float | None = None
    """The most that tuning could save, or None if the log has shapes whose time is not known."""
    load: float | None = None
    """The load at which the server was profiled."""


class KernelsFacts(PhaseFacts):
    """The facts of the tuning of kernels, whose results are in a session of their own."""

    PHASE = "kernels"
    variables: Params | None = None
    """The server's variables under which kernels are timed. They are None until tuning begins."""
    has_proposed: bool = False
    """Whether the winners have been turned into changes."""


class VerifyFacts(PhaseFacts):
    """The facts of the verification."""

    PHASE = "verify"
    holds_for: dict[str, str] | None = None
    """The hardware and software that the launches ran on, as `setup_check.facts` gives them."""
    groups: list[tuple[int, ...]] | None = None
    """The ids of the changes that are timed as one. They are kept, so a restart cannot regroup."""


class BundleFacts(PhaseFacts):
    """The facts of the phase that writes the bundle."""

    PHASE = "bundle"
    output: str | None = None
    """The folder to which `-o` asks for a copy of the bundle, until that is written."""
