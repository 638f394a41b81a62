from pathlib import Path
from typing import Annotated

import typer

from fusion_engine.cli import console, options
from fusion_engine.cli.run_selection import Runs


def _has_own_unit(row: dict[str, object]) -> bool:
    return any(column.startswith(("area_um", "area_px", "volume_um")) for column in row)


def run_measure(
    labels: Annotated[Path, typer.Argument(help="A label map, a manifest of them, or a run's output directory.")],
    cavity: options.Cavity = None,
    myocardium: options.Myocardium = None,
    right_cavity: options.RightCavity = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.csv", help="Write a row per frame and label or, if a heart label is set, per subject."
        ),
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE.png", help="Plot the volumes over frames.")] = None,
    label_names: options.LabelNames = None,
    run: Runs = None,
    data_root: options.DataRoot = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
) -> None:
    """Measure label volumes and areas or, given the heart's labels, ejection fraction and mass."""
    from fusion_engine.analysis.clinical import CardiacLabels
    from fusion_engine.jobs.evaluation.measure import measure_labels

    roles = CardiacLabels(cavity, myocardium, right_cavity)
    if plot and plot.suffix.lower() != ".png":
        raise typer.BadParameter(f"{plot} must end in .png", param_hint="--plot")
    with console.configure_runtime(threads):
        rows = measure_labels(labels, roles, out, plot, data_root, overwrite, run or (), label_names)
    # Millilitres are unreadable for a microscopic image, and mean nothing for an uncalibrated 2D one.
    printed = [row | {"volume_ml": None} if _has_own_unit(row) else row for row in rows]
    console.print_table(printed, hidden_columns=["message"])
    if any(row["status"] == "failed" for row in rows):
        raise typer.Exit(1)
