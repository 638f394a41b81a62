from pathlib import Path
from typing import Annotated

import typer

from fusion_engine.cli import console, options


def run_report(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A run's output directory.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE.html", help="[default: DIR/report.html]")] = None,
    cavity: options.Cavity = None,
    myocardium: options.Myocardium = None,
    right_cavity: options.RightCavity = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
) -> None:
    """Write an HTML report of a run: contours in three planes, structures and settings, the least confident first."""
    from fusion_engine.analysis.clinical import CardiacLabels
    from fusion_engine.jobs.evaluation.report import write_report

    roles = CardiacLabels(cavity, myocardium, right_cavity)
    with console.configure_runtime(threads):
        typer.echo(f"Wrote {write_report(directory, out, overwrite, roles)}")
