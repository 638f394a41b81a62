"""The `bench` job: time each stage and fusion method, and ANTs if it is installed."""

import logging
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Image, Scan
from fusion_engine.fusion.consensus import split_by_consensus
from fusion_engine.fusion.problem import FusionProblem
from fusion_engine.fusion.registry import METHODS
from fusion_engine.fusion.settings import FusionSettings, Size
from fusion_engine.io.manifest import read_manifest
from fusion_engine.io.scans import load_frames
from fusion_engine.io.writing import write_image
from fusion_engine.jobs.atlas_source import AtlasSource
from fusion_engine.jobs.synthetic_data import generate_heart
from fusion_engine.multiatlas.pipeline import Segmenter
from fusion_engine.registration import settings as registration
from fusion_engine.runtime.errors import FusionEngineError, UsageError
from fusion_engine.runtime.pool import get_thread_count

log = logging.getLogger(__name__)

_SYNTHETIC_ATLAS_COUNT = 20


def time_methods(
    atlases: Path | None, targets: Path | None, methods: Sequence[str], data_root: Path | None
) -> Iterator[tuple[str, float, float | None]]:
    """Yield each stage's name, its wall time in seconds and, for a fusion method, its speedup over ANTs.

    The input is the first frame of the first target, or a synthetic cohort if `atlases` and `targets` are None.
    """
    fusions = [FusionSettings(method.lower()) for method in methods or METHODS]
    segmenter, target = _load_inputs(atlases, targets, data_root)
    seconds, alignment = _time_call(partial(segmenter.align_target, [target]))
    yield "start", seconds, None
    for method in reversed(registration.NATIVE_METHODS):  # the default runs last, and its result is fused
        settings = registration.RegistrationSettings(method)
        seconds, registered = _time_call(partial(segmenter.register_atlases, target, alignment, settings))
        yield f"{method} registration of {len(registered.problem.labels)} atlases", seconds, None
    if ants_seconds := _time_ants(registered.problem):
        yield "antsJointFusion", ants_seconds, None
    for fusion in fusions:
        seconds, _ = _time_call(partial(registered.fuse_labels, fusion))
        yield f"{fusion.method} fusion", seconds, ants_seconds and ants_seconds / seconds


def write_ants_inputs(directory: Path, problem: FusionProblem, extension: str) -> list[str]:
    """Write `problem` as input files for antsJointFusion, and return the arguments that name them.

    The mask selects the non-consensus voxels.
    """
    reference = Image(problem.target[0], Grid.from_spacing(problem.labels.shape[1:], problem.spacing))

    def write_volumes(name: str, volumes: np.ndarray) -> str:
        paths = [str(directory / f"{name}_{index}{extension}") for index in range(len(volumes))]
        for path, voxels in zip(paths, volumes):
            write_image(path, voxels, reference)
        return paths[0] if len(paths) == 1 else f"[{','.join(paths)}]"

    mask = np.zeros_like(problem.labels[:1], np.uint8)
    mask.put(split_by_consensus(problem)[1], 1)
    arguments = ["-d", "3", "-t", write_volumes("target", problem.target), "-x", write_volumes("mask", mask)]
    for index, (images, labels) in enumerate(zip(problem.atlases, problem.labels, strict=True)):
        arguments += ["-g", write_volumes(f"atlas{index}", images), "-l", write_volumes(f"labels{index}", labels[None])]
    return arguments


def _load_inputs(atlases: Path | None, targets: Path | None, data_root: Path | None) -> tuple[Segmenter, Scan]:
    if atlases and targets:
        target = load_frames(read_manifest(targets, data_root)[0])[0]
        return AtlasSource.from_path(atlases, data_root).load_library().segmenter, target
    if atlases or targets:
        raise UsageError("pass both --atlases and --targets, or neither")
    return Segmenter([generate_heart(seed) for seed in range(_SYNTHETIC_ATLAS_COUNT)]), generate_heart(
        _SYNTHETIC_ATLAS_COUNT
    )


def _time_call[Result](function: Callable[[], Result]) -> tuple[float, Result]:
    """Return the wall time in seconds and the result of a second call to `function`."""
    function()  # warm-up: compiles the kernels
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def _time_ants(problem: FusionProblem) -> float | None:
    """Time antsJointFusion with the patch, search window and thread count of `jlf`; None if it is not installed."""
    program = shutil.which("antsJointFusion")
    if program is None or _is_shim(Path(program)):
        log.info("the antsJointFusion program of ANTs is not on PATH, so it is not timed")
        return None
    settings = FusionSettings("jlf").resolve_defaults(problem)
    options = ["-b", str(settings.beta), "-p", _format_radii(settings.patch), "-s", _format_radii(settings.search)]
    environment = os.environ | {"ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": str(get_thread_count())}
    with tempfile.TemporaryDirectory() as directory:
        command = [program, *write_ants_inputs(Path(directory), problem, ".nii"), *options, "-o", "out.nii"]
        start = time.perf_counter()
        process = subprocess.run(command, cwd=directory, env=environment, capture_output=True)
        seconds = time.perf_counter() - start
    if process.returncode:
        raise FusionEngineError(f"{program} failed with exit status {process.returncode}")
    return seconds


def _format_radii(size: Size) -> str:
    """Format a (z, y, x) window size as ANTs' radii, which are in (x, y, z) order."""
    return "x".join(str(side // 2) for side in reversed(size))


def _is_shim(program: Path) -> bool:
    with program.open("rb") as file:
        return any(b"fusion-engine shim" in line for line in islice(file, 2))
