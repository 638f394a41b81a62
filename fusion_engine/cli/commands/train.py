from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from fusion_engine.boosting.settings import BoostSettings as Default
from fusion_engine.cli import console, options
from fusion_engine.cli.commands.predict import Channels
from fusion_engine.pixel_classification.settings import TrainingSettings
from fusion_engine.runtime.errors import UsageError

_BY_VALIDATION = "[default: chosen by validation]"
_FROM_DATA = "[default: chosen from the data]"


def run_train(
    context: typer.Context,
    images: Annotated[Path, Option(help="A manifest with image and labels columns.")],
    out: Annotated[Path, Option(help="The model file to write.")],
    method: Annotated[
        str | None,
        Option(
            help="The network (unet), or KernelBoost as a single classifier (kb, ikb) or a cascade (autocontext, "
            f"expanded, knotted). {_BY_VALIDATION}"
        ),
    ] = None,
    preset: Annotated[str, Option(help="The training effort: fast, default or accurate.")] = "default",
    instances: Annotated[
        bool, Option("--instances", help="The labels hold one id per object: learn to separate the objects.")
    ] = False,
    unlabelled: Annotated[float | None, Option(help="For scribbles: the label value of unlabelled pixels.")] = None,
    label_names: Annotated[
        Path | None, Option(help="A table of label names and colours, which the model keeps.")
    ] = None,
    channels: Channels = None,
    resample: Annotated[bool, Option(help="Resample calibrated images to their median pixel size.")] = True,
    kernels: Annotated[Path | None, Option(help="Also write the learned kernels to this PNG file.")] = None,
    seed: Annotated[int, Option(help="The random seed. The same seed gives the same model.")] = Default.seed,
    step: Annotated[
        int | None, Option(help=f"Downsampling factor of the working grid: 1, 2, 4 or 8. {_FROM_DATA}")
    ] = Default.step,
    neighbours: Annotated[
        str | None, Option(help=f"Distances of the neighbouring slices to read, such as 1,3; 0 for none. {_FROM_DATA}")
    ] = None,
    normalise: Annotated[
        bool | None, Option(help=f"Normalise each image by its own intensity statistics. {_BY_VALIDATION}")
    ] = None,
    augment: Annotated[
        bool | None, Option(help=f"Add random rotation, mirroring, zoom, gain and offset. {_BY_VALIDATION}")
    ] = None,
    slicewise: Annotated[
        bool | None, Option(help=f"Give the network 2D convolutions instead of 3D ones. {_BY_VALIDATION}")
    ] = None,
    training_steps: Annotated[
        int | None, Option(help="The network's training steps. [default: by the preset and the image size]")
    ] = None,
    base: Annotated[str, Option(help="The classifier in a cascade: kb or ikb.")] = Default.base,
    pooling: Annotated[bool, Option(help="In ikb, pool the kernel responses.")] = Default.pooling,
    clustering: Annotated[bool, Option(help="In ikb, cluster the positive samples.")] = Default.clustering,
    levels: Annotated[int, Option(help="Maximum number of cascade levels.")] = Default.levels,
    trees: Annotated[int, Option(help="Trees per classifier.")] = Default.trees,
    samples: Annotated[int, Option(help="Pixels sampled per boosting round.")] = Default.samples,
    reach: Annotated[int, Option(help="Maximum feature offset, in pixels of the working grid.")] = Default.reach,
    loss: Annotated[str, Option(help="The boosting loss: logistic or exponential.")] = Default.loss,
    features: Annotated[bool, Option(help="Add ilastik-style feature channels.")] = Default.features,
    scales: Annotated[int, Option(help="Number of kernel scales, from 1 to 4.")] = Default.scales,
    superpixel_pooling: Annotated[
        bool, Option(help="Pool feature maps over SLIC superpixels.")
    ] = Default.superpixel_pooling,
    superpixel_features: Annotated[
        bool, Option(help="Pool over superpixels, and also use differences between the pooled maps.")
    ] = Default.superpixel_features,
    z_cut: Annotated[bool, Option(help="Apply successive levels in the XY, XZ and YZ planes.")] = Default.z_cut,
    forest: Annotated[bool, Option(help="End a cascade with a random forest.")] = Default.forest,
    fake_3d: Annotated[
        int | None, Option(help=f"Distance of the slices that the final forest reads; 0 for none. {_FROM_DATA}")
    ] = Default.fake_3d,
    normalise_scores: Annotated[
        bool, Option(help="Pass tanh of the scores between levels, instead of the raw scores.")
    ] = Default.normalise_scores,
    split: Annotated[
        str, Option(help="Branch an expanded or knotted cascade by the score's sign, or at its median (half).")
    ] = Default.split,
    axes: options.Axes = None,
    data_root: options.DataRoot = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
) -> None:
    """Train a pixel classifier on labelled images or scribbles."""
    arguments: dict[str, Any] = locals() | {"neighbours": _parse_distances(neighbours), "preset": preset.lower()}
    shared = {field.name: arguments[field.name] for field in fields(TrainingSettings) if field.name in arguments}
    boost_names = [field.name for field in fields(Default) if field.name not in shared]
    sources = {name: context.get_parameter_source(name) for name in boost_names}
    boost_options = {name: arguments[name] for name, source in sources.items() if source and source.name != "DEFAULT"}
    settings = TrainingSettings(**shared, boost_options=boost_options)

    from fusion_engine.jobs.train import describe_scores, train_to_file
    from fusion_engine.pixel_classification.model import InputOptions
    from fusion_engine.pixel_classification.model_file import load_model

    with console.configure_runtime(threads):
        is_written = train_to_file(
            images,
            out,
            settings,
            InputOptions.parse(axes, channels, resample),
            kernels=kernels,
            label_names=label_names,
            unlabelled=unlabelled,
            data_root=data_root,
            overwrite=overwrite,
        )
    typer.echo(f"wrote {out}" if is_written else f"kept {out}, which was made from the same inputs and settings")
    if scores := describe_scores(load_model(out)):
        typer.echo(scores)


def _parse_distances(text: str | None) -> tuple[int, ...] | None:
    try:
        return None if text is None else tuple(filter(None, map(int, text.split(","))))
    except ValueError:
        raise UsageError(f"--neighbours takes whole numbers, such as 1,3; got {text!r}") from None
