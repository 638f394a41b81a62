from pathlib import Path
from typing import Annotated

import typer

from fusion_engine.cli import console, options


def run_prepare(
    atlases: options.AtlasList,
    out: Annotated[Path, typer.Option(help="The library file to write. It contains the atlas images.")],
    preset: Annotated[str, typer.Option(help="The training effort: fast, default or accurate.")] = "default",
    training_steps: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="Training steps per corrector network. More steps are slower and more accurate; 0 trains no network. "
            "[default: by the preset and the atlas count]",
        ),
    ] = None,
    unlabelled_images: Annotated[
        Path | None, typer.Option(help="A manifest of images without labels, to learn from too if that gains Dice.")
    ] = None,
    label_names: options.LabelNames = None,
    slicewise: options.Slicewise = None,
    settings: options.SettingsFile = None,
    data_root: options.DataRoot = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
) -> None:
    """Train a corrector on the atlases, and write both to a library file for `segment`.

    If one of several --atlases is a library, its training is continued with the added atlases.
    """
    from fusion_engine.jobs import prepare
    from fusion_engine.jobs.atlas_source import AtlasSource

    with console.configure_runtime(threads):
        source = AtlasSource.from_paths(atlases, data_root, label_names)
        arguments = training_steps, overwrite, preset.lower(), unlabelled_images, data_root
        report = prepare.run_preparation(source, out, settings, *arguments, slicewise=slicewise)
    typer.echo(f"{out} contains {report['atlases']} atlases")
    if unlabelled_images and (used_count := report.get("unlabelled_images")):
        typer.echo(f"It also learned from {used_count} unlabelled images")
    elif unlabelled_images:
        typer.echo("The unlabelled images gained no Dice, so the library is the same as without them")
    if "expected_dice" in report:
        sample = f" of {report['sampled_atlases']} of the atlases" if "sampled_atlases" in report else ""
        typer.echo(
            f"Mean Dice to expect, by cross-validation{sample}: {report['expected_dice']:.3f} "
            f"(fusion alone: {report['stages']['fusion']:.3f})"
        )
        for label, dice in report["label_dice"].items():
            name = report.get("label_names", {}).get(label)
            typer.echo(f"  label {label}{f' ({name})' if name else ''}: {dice:.3f}")
