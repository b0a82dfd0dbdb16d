"""The command `rocmtune doctor`, which lists the providers and can test them."""

import json
import tempfile
import textwrap
from pathlib import Path

import click

from rocmtune.cli import options
from rocmtune.cli.running import say, warn
from rocmtune.core.backends.backend import Availability
from rocmtune.core.backends.reliances import check
from rocmtune.core.engine.availability import providers_in
from rocmtune.core.engine.selftest import self_test
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.hardware import stacks
from rocmtune.core.io.display import as_table
from rocmtune.core.measure import probe_runner
from rocmtune.core.session.outputs import JSON, check_output, save
from rocmtune.core.session.summary import hardware_text

_WIDEST_SUBJECT = 33


@click.command()
@options.stack_option
@click.option("--device", default="auto", metavar="auto|cpu|0", help="[auto]")
@click.option(
    "--selftest", is_flag=True, help="Tune, export, load and check a shape with each provider."
)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    default="rocmtune-selftest.json",
    metavar="FILE",
    help="The self-test's report [rocmtune-selftest.json].",
)
def doctor(stack: str | None, device: str, selftest: bool, output: Path) -> None:
    """List each provider as available here or not, with the reason.

    The source of the installed vLLM, SGLang, AITER and ATOM is checked for everything that
    rocmtune uses in it. With --stack, the self-test takes only that stack's providers.
    """
    environment, _ = stacks.with_stack(probe_runner.detect(device), stack or "auto")
    toolchain = ", ".join(f"{name} {version}" for name, version in environment.toolchain.items())
    say(f"{hardware_text(environment)} ({environment.arch}; {toolchain})")
    say(f"stack: {environment.stack}")
    packages = check.check_the_installed()
    for package in packages:
        say(package.summary)
    rows = [(o.subject, o.provider, _availability(o, packages)) for o in providers_in(environment)]
    # One very long name would push every row's answer off the screen.
    usual = [row for row in rows if len(row[0]) <= _WIDEST_SUBJECT]
    click.echo("\n".join(as_table([("for", "provider", "available"), *usual])))
    for row in (each for each in rows if each not in usual):
        click.echo("  ".join(row))
    usable = dict.fromkeys(
        subject.partition(",")[0] for subject, _, is_so in rows if is_so == "yes"
    )
    say("\n" + textwrap.fill(f"Here, rocmtune can tune: {', '.join(usable) or 'nothing'}."))
    doubts = [warning for package in packages for warning in package.warnings]
    warn(doubts)
    if not selftest:
        return
    check_output(output, JSON)
    say("running the self-test; with AITER, its first builds can take an hour")
    with tempfile.TemporaryDirectory(prefix="rocmtune-selftest-") as folder:
        outcomes, report = self_test(environment, device, stack or "auto", Path(folder))
    report["doubts"] = doubts
    rows = [
        (
            o.subject,
            o.provider or "",
            f"FAILED: {o.problem}" if o.problem else f"passed, error {o.error:.1e}",
        )
        for o in outcomes
    ]
    click.echo("\n".join(["", *as_table([("for", "provider", "self-test"), *rows])]))
    warn(save(output, json.dumps(report, indent=2) + "\n", JSON))
    say(f"wrote {output}")
    if failed := sum(outcome.problem is not None for outcome in outcomes):
        raise RocmtuneError(f"{failed} of {len(outcomes)} failed; please send us that report")


def _availability(row: Availability, packages: list[check.Checked]) -> str:
    causes = [row.why_not, *(each.why_not(row.subject, row.provider) for each in packages)]
    return next((f"no: {cause}" for cause in causes if cause), "yes")
