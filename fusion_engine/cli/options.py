"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Threads = Annotated[int | None, typer.Option(min=1, help="Threads to use. [default: all that the process may use]")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace results made from other inputs or settings.")]
DataRoot = Annotated[Path | None, typer.Option(help="Resolve a manifest's relative paths from here.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")]
Shard = Annotated[str | None, typer.Option(metavar="I/N", help="Run only shard I of the N shards of the targets.")]

AtlasList = Annotated[
    list[Path],
    typer.Option("--atlases", help="A manifest of labelled images, or a library. Repeat it to join several."),
]
LabelNames = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Label names and colours: a CSV, or an ITK-SNAP, Slicer or FreeSurfer table."),
]
Targets = Annotated[Path, typer.Option(help="A manifest of images, one image or a DICOM directory.")]
OutputDirectory = Annotated[Path, typer.Option(help="The output directory.")]
Method = Annotated[
    str | None,
    typer.Option(help="mv, staple, pb, pbaf, svmaf, jlf or jlf-af. [default: jlf, and a library's corrector]"),
]
Registration = Annotated[str | None, typer.Option(help="dense, ffd, sitk or affine. [default: dense]")]
AtlasCount = Annotated[int | None, typer.Option(min=1, help="Use this many best-matching atlases. [default: 40]")]
Refine = Annotated[
    bool | None, typer.Option(help="Register again, towards the atlases' consensus. [default: for slices]")
]
Slicewise = Annotated[
    bool | None, typer.Option(help="Register and fuse slice by slice, or in 3D. [default: chosen from the atlases]")
]
Patch = Annotated[str | None, typer.Option(help="Patch size in voxels, such as 7x7x1.")]
Search = Annotated[str | None, typer.Option(help="Search window in voxels, such as 5x5x1.")]
Features = Annotated[
    str | None, typer.Option(help="Feature groups, from intensity,gradient,context,brief. [default: all]")
]
SettingsFile = Annotated[Path | None, typer.Option("--settings", help="A settings file. Options override it.")]
Axes = Annotated[str | None, typer.Option(help="The axes of TIFF files, such as ZYX, CYX or ZCYX, if unnamed.")]

Cavity = Annotated[int | None, typer.Option(min=1, metavar="N", help="The label of the left ventricle's cavity.")]
Myocardium = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="The label of the myocardium. Alone, it encloses the cavity.")
]
RightCavity = Annotated[int | None, typer.Option(min=1, metavar="N", help="The label of the right ventricle's cavity.")]
