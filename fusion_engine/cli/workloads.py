"""The workloads of `compile`: the commands themselves, on small synthetic cohorts.

Running the commands compiles their kernels for exactly the argument types that they use.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fusion_engine.cli.main import build_app
from fusion_engine.core.geometry import Grid, Spacing
from fusion_engine.core.images import Image, LabelMap, Scan
from fusion_engine.dropin.shim import compile_kernels
from fusion_engine.fusion.registry import METHODS
from fusion_engine.jobs.synthetic_data import generate_heart, write_cohort
from fusion_engine.registration.settings import METHODS as REGISTRATIONS
from fusion_engine.runtime.compilation import Workload

_ATLAS_COUNT = 6
# Per layout: the index into a synthetic heart's (z, y, x) arrays, and the spacing in millimetres.
_LAYOUTS: dict[str, tuple[Any, Spacing]] = {
    "slices": (np.s_[:, ::2, ::2], (10.0, 3.2, 3.2)),
    "volumes": (np.s_[np.arange(24) // 3, 14:98:3, 14:98:3], (3.3, 4.8, 4.8)),
    "images": (np.s_[3:4], (1.0, 1.0, 1.0)),
}
_SCANS = "--atlases {atlases} --targets {targets}"
_FUSE = "fuse --target {targets} --atlases {atlases} --out {out}.nii --method"
_TRAIN = "train --images {atlases} --out {directory}/model --overwrite"
_BOOST = f"{_TRAIN} --trees 4 --samples 2000 --levels 2"
_PREDICT = "predict --model {directory}/model --images {targets} --out {out} --probabilities"


def list_stages() -> list[list[Workload]]:
    """Return the workloads of all commands, slowest first. Those of one stage share few kernels."""

    def make_workload(*commands: str, layouts: tuple[str, ...] = ("slices", "volumes")) -> Workload:
        return partial(run_commands, commands, layouts)

    registration = make_workload(*(f"register {_SCANS} --out {{out}} --registration {name}" for name in REGISTRATIONS))
    joint_methods = [name for name, method in METHODS.items() if method.function.startswith("joint.")]
    fusion = make_workload(*(f"{_FUSE} {name}" for name in METHODS if name not in joint_methods))
    pixel_layouts = "images", "slices"
    boosting = make_workload(_BOOST, f"{_PREDICT} --instances", f"{_BOOST} --step 2", _PREDICT, layouts=pixel_layouts)
    network = make_workload(f"{_TRAIN} --method unet --training-steps 2 --instances", _PREDICT, layouts=pixel_layouts)
    library = make_workload(
        "prepare --atlases {atlases} --out {directory}/library --training-steps 2",
        "segment --atlases {directory}/library --targets {targets} --out {out} --probabilities --graph-cut",
    )
    segmentation = make_workload(
        *(f"segment {_SCANS} --out {{out}} --method {name}" for name in joint_methods),
        "evaluate --truth {targets} --predictions {directory}/0",  # the `out` of the first command
    )
    rare_options = partial(compile_kernels, all_options=True)
    return [[registration, fusion, boosting, compile_kernels], [library, rare_options, segmentation, network]]


def run_commands(commands: tuple[str, ...], layouts: tuple[str, ...]) -> None:
    """Run each of the command line templates `commands` on a cohort in each of `layouts`."""
    for layout in layouts:
        with tempfile.TemporaryDirectory() as name:
            directory, scans = Path(name), [_generate_scan(seed, layout) for seed in range(_ATLAS_COUNT + 1)]
            atlases = write_cohort(directory / "atlases.csv", scans[1:])
            targets = write_cohort(directory / "targets.csv", scans[:1])
            for index, command in enumerate(commands):
                paths = {"directory": directory, "atlases": atlases, "targets": targets, "out": directory / str(index)}
                arguments = [word.format(**paths) for word in command.split()]
                if status := build_app(arguments[0])([*arguments, "--threads", "1"], standalone_mode=False):
                    raise RuntimeError(f"`{command}` exited with status {status} on the layout {layout}")


def _generate_scan(seed: int, layout: str) -> Scan:
    heart, (index, spacing) = generate_heart(seed), _LAYOUTS[layout]
    assert heart.labels
    voxels, labels = heart.image.voxels[index], heart.labels.indices[index]
    grid = Grid.from_spacing(voxels.shape, spacing)
    return Scan(heart.id, (Image(voxels, grid),), LabelMap.from_values(labels, grid))
