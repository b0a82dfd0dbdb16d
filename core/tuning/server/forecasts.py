"""Keeps a server session's forecast up to date, where the estimator leads or stands in."""

from rocmtune.core.errors import InputError
from rocmtune.core.estimate.system import system_named
from rocmtune.core.io.display import counted
from rocmtune.core.planning import wording
from rocmtune.core.planning.guide import Guide
from rocmtune.core.planning.modelled_server import ModelledServer
from rocmtune.core.serving import space
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points
from rocmtune.core.session.records import Target
from rocmtune.core.session.store import Writer


def guide_of(writer: Writer, target: Target, gpus: int) -> Guide | None:
    """Returns the guide of a hybrid search and stores its forecast. Other searches get None."""
    if writer.session.settings.evaluation != "hybrid":
        return None
    guide = Guide(writer.session, target, gpus)
    writer.save(guide.forecast)
    return guide


def check_and_forecast(writer: Writer, target: Target, gpus: int) -> None:
    """Forecasts before the first launch, so that a model which cannot be estimated costs none."""
    if writer.session.settings.evaluation != "hybrid":
        return
    try:
        ModelledServer(writer.session, target)
        if points.server_of(target).traffic.shape.input_tokens and (
            guide := guide_of(writer, target, gpus)
        ):
            unfit = sum(option.refusal is not None for option in guide.forecast.options)
            remark = f"; {counted(unfit, 'layout')} cannot run" if unfit else ""
            writer.log(wording.outcome_text(guide.forecast) + remark)
    except InputError as error:
        raise InputError(f"{error}; --evaluation real needs no model") from None


def forecast_alone(writer: Writer, target: Target) -> None:
    """Finishes a session with only a forecast, and launches nothing."""
    session, run = writer.session, points.server_of(target)
    if run.searched is None or not session.trials:
        part = system_named(ModelledServer(session, target).system).part
        context = space.context_on_part(run, part, target.device_count)
        searched, _ = space.resolve(ServerCommand(run), context, None)
        target.server = space.settled(run, context, searched)
    forecast = Guide(session, target, target.device_count).forecast
    session.run.ending = "finished"
    writer.save(target, forecast)
    writer.log(f"finished, with nothing launched; {wording.outcome_text(forecast)}")
