from typing import Annotated

import typer

from fusion_engine.cli import console, experiments, options


def run_segment(
    atlases: options.AtlasList,
    targets: options.Targets,
    out: options.OutputDirectory,
    method: options.Method = None,
    registration: options.Registration = None,
    atlas_count: options.AtlasCount = None,
    refine: options.Refine = None,
    slicewise: options.Slicewise = None,
    patch: options.Patch = None,
    search: options.Search = None,
    features: options.Features = None,
    graph_cut: Annotated[
        bool | None, typer.Option(help="Smooth the labels in space and time with a graph cut. [default: off]")
    ] = None,
    cine: Annotated[
        str | None,
        typer.Option(
            help="How to segment a cine. direct: fuse labels in every frame. propagate: fuse labels in key frames, "
            "and warp them to the other frames. [default: direct]"
        ),
    ] = None,
    series: Annotated[str | None, typer.Option(help="The series to read, if a DICOM directory has several.")] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Also write one probability map per label.")
    ] = False,
    formats: Annotated[
        list[str] | None,
        typer.Option(
            "--format", help="Also write the labels as seg-nrrd, dicom-seg or rtstruct. Repeatable. [default: nifti]"
        ),
    ] = None,
    write_image: Annotated[
        bool, typer.Option("--write-image", help="Also write the image as NIfTI, to edit the labels on.")
    ] = False,
    label_names: options.LabelNames = None,
    settings: options.SettingsFile = None,
    data_root: options.DataRoot = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    shard: options.Shard = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Segment images or cines by multi-atlas registration and label fusion."""
    from dataclasses import replace

    from fusion_engine.io.manifest import read_manifest
    from fusion_engine.jobs.atlas_source import AtlasSource
    from fusion_engine.jobs.batch.job import BatchOptions
    from fusion_engine.jobs.batch.runner import run_batch
    from fusion_engine.jobs.segment import SegmentJob, parse_formats
    from fusion_engine.multiatlas.settings import resolve_options

    overrides = resolve_options(
        settings,
        method=method,
        registration=registration,
        atlas_count=atlas_count,
        refine=refine,
        slicewise=slicewise,
        patch=patch,
        search=search,
        features=features,
        graph_cut=graph_cut,
        cine=cine,
    )
    with console.configure_runtime(threads):
        extra_formats = parse_formats(experiments.parse_names(formats))
        source = AtlasSource.from_paths(atlases, data_root, label_names)
        job = SegmentJob(source, overrides, probabilities, extra_formats, write_image)
        rows = [replace(row, series=row.series or series) for row in read_manifest(targets, data_root)]
        batch_options = BatchOptions(overwrite, shard, scheduler, threads, (*atlases, targets))
        summary = run_batch(job, rows, out, batch_options)
    console.finish_batch(summary, out)
