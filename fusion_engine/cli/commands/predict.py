from pathlib import Path
from typing import Annotated, Literal

import typer

from fusion_engine.cli import console, options

Channels = Annotated[
    str | None, typer.Option(help="The channels to use, by name or by number from 1, such as DAPI,GFP or 1,3.")
]


def run_predict(
    model: Annotated[Path, typer.Option(help="A model file written by `train`.")],
    images: Annotated[Path, typer.Option(help="A manifest of images, an image file, or a directory of slices.")],
    out: options.OutputDirectory,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Also write a probability map per label.")
    ] = False,
    overlay: Annotated[
        bool, typer.Option("--overlay", help="Also write a PNG of the label contours on the middle slice.")
    ] = False,
    instances: Annotated[
        bool,
        typer.Option("--instances", help="Also separate, count and measure objects. `train --instances` implies it."),
    ] = False,
    min_area: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="PIXELS", help="An object's minimum area, instead of one from the training objects."
        ),
    ] = None,
    output_format: Annotated[
        Literal["ome-zarr", "tiff"] | None,
        typer.Option("--format", help="The results' format, instead of the input's."),
    ] = None,
    channels: Channels = None,
    resample: Annotated[bool, typer.Option(help="Predict calibrated images at the training pixel size.")] = True,
    axes: options.Axes = None,
    data_root: options.DataRoot = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    shard: options.Shard = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Segment images or stacks with a trained model."""
    from fusion_engine.io.manifest import read_manifest
    from fusion_engine.io.validation import check_exists
    from fusion_engine.jobs.batch.job import BatchOptions
    from fusion_engine.jobs.batch.runner import run_batch
    from fusion_engine.jobs.predict import PredictJob
    from fusion_engine.pixel_classification.model import InputOptions
    from fusion_engine.runtime.extras import import_extra

    with console.configure_runtime(threads):
        check_exists(model)
        if output_format == "ome-zarr":
            import_extra("zarr", "zarr", "--format ome-zarr")
        inputs = InputOptions.parse(axes, channels, resample)
        job = PredictJob(model.resolve(), probabilities, overlay, inputs, instances, min_area, output_format)
        batch = BatchOptions(overwrite, shard, scheduler, threads, (images,))
        lines = run_batch(job, read_manifest(images, data_root), out, batch)
    console.finish_batch(lines, out)
