from typing import Annotated

import typer

from fusion_engine.cli import console, experiments, options

_DEFAULT_METHODS = ["mv", "pb", "pbaf", "svmaf", "jlf"]


def run_crossval(
    atlases: experiments.LabeledAtlases,
    out: options.OutputDirectory,
    methods: Annotated[
        list[str] | None,
        typer.Option(
            "--methods",
            "--method",
            help="The fusion methods to compare. The suffix +gc adds a graph cut. "
            f"[default: {','.join(_DEFAULT_METHODS)}]",
        ),
    ] = None,
    folds: experiments.Folds = None,
    subjects: Annotated[int | None, typer.Option(min=1, help="The number of subjects to score. [default: all]")] = None,
    cavity: options.Cavity = None,
    myocardium: options.Myocardium = None,
    right_cavity: options.RightCavity = None,
    registration: options.Registration = None,
    atlas_count: options.AtlasCount = None,
    slicewise: options.Slicewise = None,
    settings: options.SettingsFile = None,
    data_root: options.DataRoot = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    shard: options.Shard = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Compare fusion methods by cross-validation on the atlases."""
    from fusion_engine.analysis.clinical import CardiacLabels
    from fusion_engine.jobs.batch.job import BatchOptions
    from fusion_engine.jobs.cross_validation import crossval
    from fusion_engine.jobs.cross_validation.experiment import Experiment
    from fusion_engine.multiatlas.settings import SegmentSettings, resolve_options

    overrides = resolve_options(settings, registration=registration, atlas_count=atlas_count, slicewise=slicewise)
    names = experiments.parse_names(methods) or _DEFAULT_METHODS
    variants = crossval.build_method_variants(SegmentSettings().apply_options(**overrides), names)
    roles = CardiacLabels(cavity, myocardium, right_cavity)
    batch_options = BatchOptions(overwrite, shard, scheduler, threads, tuple(atlases))
    with console.configure_runtime(threads), experiments.exit_if_incomplete(out, shard):
        source, subject_folds = experiments.open_atlases(atlases, data_root, folds, out)
        experiment = Experiment(source, variants, subject_folds, roles)
        trials = crossval.run_cross_validation(experiment, subjects, out, batch_options)
    for table in crossval.build_console_tables(trials):
        console.print_table(table)
        typer.echo()
    typer.echo(f"All tables and plots are in {out}")
