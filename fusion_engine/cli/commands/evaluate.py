from pathlib import Path
from typing import Annotated

import typer

from fusion_engine.cli import console, options
from fusion_engine.cli.run_selection import Runs


def run_evaluate(
    truth: Annotated[Path, typer.Option(help="A manifest with a labels column, or a label map.")],
    predictions: Annotated[Path, typer.Option(help="A directory with <id>_labels for each row, or a label map.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Write a row per image and label.")] = None,
    border: Annotated[
        int,
        typer.Option(
            "--ignore-border",
            "--border",
            min=0,
            metavar="PIXELS",
            help="Ignore the background within this in-plane distance of the true labels.",
        ),
    ] = 0,
    instances: Annotated[
        bool, typer.Option("--instances", help="The labels hold one id per object: also match and count the objects.")
    ] = False,
    label_names: options.LabelNames = None,
    run: Runs = None,
    data_root: options.DataRoot = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
) -> None:
    """Compare predictions with the truth: overlap, surface distances and accuracy."""
    from fusion_engine.analysis.comparison import summarize_images, summarize_labels, summarize_objects
    from fusion_engine.jobs.evaluation.evaluate import evaluate_predictions

    with console.configure_runtime(threads):
        results = evaluate_predictions(
            truth, predictions, out, border, data_root, overwrite, run or (), label_names, instances
        )
    if comparisons := [result.comparison for result in results if result.comparison]:
        names: dict[object, str] = {value: name for result in results for value, name in result.names.items()}
        rows = summarize_labels(comparisons)
        console.print_table([{"label": row["label"], "name": names.get(row["label"])} | row for row in rows])
        typer.echo()
        counts = [result.objects for result in results if result.objects]
        console.print_table(summarize_images(comparisons) + (summarize_objects(counts) if counts else []))
    if failed := {result.id for result in results if result.message}:
        image_count = len({result.id for result in results})
        typer.echo(f"\n{len(failed)} of {image_count} images could not be compared; see the errors.")
        raise typer.Exit(1)
