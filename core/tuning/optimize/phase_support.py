"""Says which phases this server, on this machine, can go through."""

from rocmtune.core.hardware import stacks
from rocmtune.core.serving.adapters import ADAPTERS, TEMPLATE
from rocmtune.core.session import points
from rocmtune.core.session.optimization import PhaseName
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.session.settings import BUILT_IN_STACK
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.optimize.facts import ProfileFacts


def skip_reason(session: Session, name: PhaseName) -> str | None:
    """Returns why a phase cannot be done, or None if it can, as far as is known yet."""
    run = points.run_of(session)
    if name == "settings" and run.searched == {} and len(session.trials) < 2:
        return "no setting is listed to try"
    if name == "profile":
        return why_no_profile(run)
    return _why_no_kernels(session) if name == "kernels" else None


def why_no_profile(run: ServerRun) -> str | None:
    adapter = ADAPTERS[run.framework]
    return None if adapter.profilers else f"{adapter.title} has no profiler that gives a trace"


def stack_of(session: Session) -> str:
    """Returns the stack that would load the tuned kernels."""
    framework = points.run_of(session).framework
    if session.settings.stack != "auto":
        return session.settings.stack
    if framework != TEMPLATE.name:
        return framework
    return BUILT_IN_STACK if ProfileFacts.of(session).uses_the_api else "torch"


def _why_no_kernels(session: Session) -> str | None:
    adapter, environment = ADAPTERS[points.run_of(session).framework], session.run.environment
    stack, profile = stack_of(session), session.phases["profile"]
    is_cpu = environment is not None and environment.kind == "cpu"
    if not adapter.profilers:
        return f"{adapter.title} loads no tuned kernels"
    if adapter is TEMPLATE and profile.is_open:
        return None
    if is_cpu and stack == "torch" and profile.state == "done":
        return "TunableOp needs a GPU, and the server does not call rocmtune's load_linear"
    if is_cpu and stack not in (BUILT_IN_STACK, "torch") and session.settings.stack == "auto":
        return f"on a CPU, {adapter.title} loads no tuned kernels"
    if cause := stacks.unavailability_reason(stack):
        return f"{cause}; install rocmtune in the server's own Python"
    if not profile.is_open and not ProfileFacts.of(session).inputs:
        return "there is no profile to say which kernels run"
    return None
