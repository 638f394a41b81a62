from typing import Annotated

import typer

from fusion_engine.cli import console, experiments, options


def run_tune(
    atlases: experiments.LabeledAtlases,
    out: options.OutputDirectory,
    sweeps: Annotated[
        list[str] | None,
        typer.Option(
            "--sweeps",
            "--sweep",
            help="The parameter sweeps to run: candidates, bandwidth, svm, control-spacing, atlases, patch, search, "
            "joint, affine, features, weights, refine and graph-cut. [default: all]",
        ),
    ] = None,
    methods: Annotated[
        list[str] | None,
        typer.Option("--methods", "--method", help="The fusion methods to tune. [default: depends on the sweep]"),
    ] = None,
    folds: experiments.Folds = None,
    subjects: Annotated[int, typer.Option(min=1, help="The maximum number of subjects to score.")] = 10,
    registration: options.Registration = None,
    atlas_count: options.AtlasCount = None,
    slicewise: options.Slicewise = None,
    settings: options.SettingsFile = None,
    data_root: options.DataRoot = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Optimise settings by cross-validation, and write them to a file for `segment --settings`."""
    from fusion_engine.jobs.batch.job import BatchOptions
    from fusion_engine.jobs.cross_validation import tune
    from fusion_engine.jobs.cross_validation.sweeps import build_sample_problem
    from fusion_engine.multiatlas.settings import SegmentSettings, resolve_options

    overrides = resolve_options(settings, registration=registration, atlas_count=atlas_count, slicewise=slicewise)
    batch_options = BatchOptions(overwrite, None, scheduler, threads, (*atlases, *filter(None, [settings])))
    with console.configure_runtime(threads), experiments.exit_if_incomplete(out):
        source, subject_folds = experiments.open_atlases(atlases, data_root, folds, out)
        plan = tune.plan_sweeps(
            tune.choose_slicewise(SegmentSettings().apply_options(**overrides), source),
            build_sample_problem(source.rows, subject_folds),
            experiments.parse_names(sweeps),
            experiments.parse_names(methods or [overrides.get("method", "")]),
        )
        console.print_table(tune.tune_settings(source, subject_folds, plan, subjects, out, batch_options))
    typer.echo(f"\nThe best settings are in {out / tune.SETTINGS_FILE}")
