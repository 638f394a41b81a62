from pathlib import Path
from typing import Annotated

import typer

from fusion_engine.cli import console, options


def run_info(
    file: Annotated[Path, typer.Argument(help="A library, a model, an image, a DICOM directory or a manifest.")],
    series: Annotated[str | None, typer.Option(help="The series to read, if a DICOM directory has several.")] = None,
    axes: options.Axes = None,
) -> None:
    """Say what a file holds, as fusion-engine reads it."""
    from fusion_engine.jobs.info import describe_file

    with console.configure_runtime():
        description = {heading: value for heading, value in describe_file(file, series, axes).items() if value}
    width = max(map(len, description)) + 2
    for heading, value in description.items():
        for index, line in enumerate(value if isinstance(value, list) else [value]):
            typer.echo(f"{'' if index else heading:<{width}}{line}")
