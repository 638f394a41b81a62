from pathlib import Path
from typing import Annotated

import typer

from fusion_engine.cli import console, options


def run_fuse(
    target: Annotated[
        Path, typer.Option(help="The target image, or a one-row manifest that also lists its mask and modalities.")
    ],
    atlases: Annotated[Path, typer.Option(help="A manifest of atlases on the target's grid.")],
    out: Annotated[Path, typer.Option(help="The label map to write.")],
    method: options.Method = None,
    patch: options.Patch = None,
    search: options.Search = None,
    features: options.Features = None,
    slicewise: Annotated[
        bool | None, typer.Option(help="Fuse slice by slice, or in 3D. [default: by the voxel spacing]")
    ] = None,
    match_intensities: Annotated[bool, typer.Option(help="Match each atlas's histogram to the target's.")] = True,
    settings: options.SettingsFile = None,
    data_root: options.DataRoot = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
) -> None:
    """Fuse the labels of atlases that are already registered to the target."""
    from fusion_engine.fusion.joint.workloads import compile_joint_fusion, is_joint_fusion_cached
    from fusion_engine.multiatlas.settings import SegmentSettings, resolve_options
    from fusion_engine.runtime.compilation import run_with_workers

    overrides = resolve_options(
        settings, method=method, patch=patch, search=search, features=features, slicewise=slicewise
    )
    segment_settings = SegmentSettings().apply_options(**overrides)

    def run_job() -> None:
        from fusion_engine.jobs.fuse import fuse_files  # a slow import, which a worker need not wait for

        fuse_files(target, atlases, out, segment_settings, match_intensities, data_root, overwrite)

    needs_worker = segment_settings.fusion.method.startswith("jlf") and not is_joint_fusion_cached()
    with console.configure_runtime(threads):
        run_with_workers(run_job, [compile_joint_fusion] if needs_worker else [])
