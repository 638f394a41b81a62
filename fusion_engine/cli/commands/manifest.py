from pathlib import Path
from typing import Annotated

import typer

from fusion_engine.cli import console, options

_SOURCE = "DIR|PATTERN"


def run_manifest(
    images: Annotated[str, typer.Option(metavar=_SOURCE, help="The images, or an nnU-Net or Decathlon dataset.json.")],
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="The manifest to write.")],
    labels: Annotated[str | None, typer.Option(metavar=_SOURCE, help="Their label maps.")] = None,
    masks: Annotated[str | None, typer.Option(metavar=_SOURCE, help="Their masks.")] = None,
    landmarks: Annotated[str | None, typer.Option(metavar=_SOURCE, help="Their landmarks.")] = None,
    modality: Annotated[
        list[str] | None, typer.Option(metavar=f"NAME={_SOURCE}", help="A further modality. May be repeated.")
    ] = None,
    test: Annotated[bool, typer.Option("--test", help="List the test cases of a dataset.json.")] = False,
    skip_unpaired: Annotated[
        bool, typer.Option("--skip-unpaired", help="Skip images that lack one of their files.")
    ] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a manifest from directories, patterns or a dataset.json.

    Put a pattern in quotes. In it, * and ? are wildcards, and {id}, {subject} and {phase} fill
    those columns: 'scans/{subject}_{phase}.nii.gz'. Files are paired by their names.
    """
    from fusion_engine.jobs.manifest.builder import list_images, make_paths_relative
    from fusion_engine.jobs.manifest.datasets import find_dataset_file, list_dataset_images
    from fusion_engine.jobs.outputs import OutputGuard

    sources = {"labels": labels, "mask": masks, "landmarks": landmarks}
    column_patterns = {column: pattern for column, pattern in sources.items() if pattern is not None}
    for text in modality or []:
        name, _, pattern = text.partition("=")
        if not (name and pattern) or f"image_{name.lower()}" in column_patterns:
            raise typer.BadParameter(f"expected NAME=PATTERN with a unique NAME, got {text!r}", param_hint="--modality")
        column_patterns[f"image_{name.lower()}"] = pattern
    dataset = find_dataset_file(images)
    if dataset and column_patterns:
        raise typer.BadParameter("a dataset.json lists all files, so no other pattern applies", param_hint="--images")
    if test and not dataset:
        raise typer.BadParameter("needs a dataset.json as --images", param_hint="--test")
    with console.configure_runtime():
        if dataset:
            entries = list_dataset_images(dataset, test, skip_unpaired, out, overwrite)
        else:
            entries = list_images(images, column_patterns, skip_unpaired)
    files = [cell for entry in entries for cell in entry.values() if isinstance(cell, Path)]
    rows = [make_paths_relative(out.parent, entry) for entry in entries]
    OutputGuard([*files, *filter(None, [dataset])], overwrite).write_table(out, rows)
    typer.echo(f"Listed {len(rows)} images in {out}")
