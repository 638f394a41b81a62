from fusion_engine.cli import console, options


def run_register(
    atlases: options.AtlasList,
    targets: options.Targets,
    out: options.OutputDirectory,
    registration: options.Registration = None,
    atlas_count: options.AtlasCount = None,
    refine: options.Refine = None,
    slicewise: options.Slicewise = None,
    settings: options.SettingsFile = None,
    data_root: options.DataRoot = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    shard: options.Shard = None,
) -> None:
    """Register the most similar atlases to each target and write them, without label fusion."""
    from fusion_engine.io.manifest import read_manifest
    from fusion_engine.jobs.atlas_source import AtlasSource
    from fusion_engine.jobs.batch.job import BatchOptions
    from fusion_engine.jobs.batch.runner import run_batch
    from fusion_engine.jobs.register import RegisterJob
    from fusion_engine.multiatlas.settings import resolve_options

    overrides = resolve_options(
        settings, registration=registration, atlas_count=atlas_count, refine=refine, slicewise=slicewise
    )
    with console.configure_runtime(threads):
        job = RegisterJob(AtlasSource.from_paths(atlases, data_root), overrides)
        batch_options = BatchOptions(overwrite, shard, named_files=(*atlases, targets))
        summary = run_batch(job, read_manifest(targets, data_root), out, batch_options)
    console.finish_batch(summary, out)
