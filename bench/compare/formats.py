"""DICOM segmentations and OME-Zarr.

Times are CPU time on one thread.

**Round trips.** The first atlas of each data set is saved as a DICOM series. Its reference labels are written
as a SEG and as an RTSTRUCT, and read back as a manifest's `labels`. The times include reading the series' headers.
Dice is that of the worst label. plastimatch, which must be installed, reads the head and neck RTSTRUCT independently.

**OME-Zarr.** `predict` labels 1024³ voxels of 8 bits, tiled from the electron microscopy test stack. The OME-Zarr
has chunks of 128³ and zarr's default compression, and the TIFF is uncompressed. The model has only 10 trees on a
coarse grid, so that reading and writing are a larger part of the time than with any useful model. The benchmark
fails if the two results differ.
"""

import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
import tifffile
import zarr

from bench.harness import PROGRAM, Context, ResultRow, measure_cpu_time, run_process
from fusion_engine.core.images import Image, LabelMap
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.orientation import find_canonical_reordering
from fusion_engine.imaging.regridding import align_labels
from fusion_engine.io.manifest import Row, read_manifest
from fusion_engine.io.reading import read_label_volume
from fusion_engine.io.result_formats import RESULT_FORMATS, write_result
from fusion_engine.io.scans import load_scan

DATA_SETS = {"Prostate": "prostate", "Head and neck": "head_neck", "Brain": "brain"}
FORMATS = {"SEG": "dicom-seg", "RTSTRUCT": "rtstruct"}
STACK_SIDE, CHUNK_SIDE = 1024, 128
MODEL_OPTIONS = ["--method=kb", "--trees=10", "--samples=3000", "--step=4", "--neighbours=1"]
MODEL_OPTIONS += ["--no-features", "--no-augment", "--no-normalise"]


def run_benchmark(context: Context) -> list[ResultRow]:
    return [*(result for name in DATA_SETS for result in _measure_round_trips(context, name)), *_measure_zarr(context)]


def _measure_round_trips(context: Context, title: str) -> list[ResultRow]:
    atlas = load_scan(read_manifest(context.data_directory / DATA_SETS[title] / "atlases.csv")[0], labelled=True)
    assert atlas.labels
    directory = context.work_directory / DATA_SETS[title]
    row = Row("case", _save_series(directory / "series", atlas.image))
    image = load_scan(row).image
    labels, results = align_labels(atlas.labels, image), []
    for format_title, name in FORMATS.items():
        path = directory / f"case{RESULT_FORMATS[name]}"
        write_seconds, _ = measure_cpu_time(partial(write_result, name, path, [labels], image, row))
        read_seconds, volume = measure_cpu_time(partial(read_label_volume, path, image))
        summary = f"written in {write_seconds:.2g} s, read in {read_seconds:.2g} s; {path.stat().st_size / 1e6:.3g} MB"
        peer = ""
        if (title, name) == ("Head and neck", "rtstruct"):
            peer = f"read by plastimatch: {_describe_agreement(labels, _read_with_plastimatch(path, row, labels))}"
        measure = f"{title}, {len(labels.values) - 1} labels, to {format_title} and back"
        results.append(ResultRow(measure, f"{_describe_agreement(labels, volume.values[0, 0])}; {summary}", peer))
    return results


def _save_series(directory: Path, image: Image) -> Path:
    image = find_canonical_reordering(image.grid).reorder_image(image)
    grid, study_uid, series_uid, frame_uid = image.grid, *(pydicom.uid.generate_uid() for _ in range(3))
    directory.mkdir(parents=True)
    for z, pixels in enumerate(image.voxels):
        dataset = pydicom.Dataset()
        dataset.SOPClassUID, dataset.Modality = pydicom.uid.CTImageStorage, "CT"
        dataset.set_pixel_data(pixels.astype(np.int16), "MONOCHROME2", 16)
        dataset.StudyInstanceUID, dataset.SeriesInstanceUID = study_uid, series_uid
        dataset.FrameOfReferenceUID = frame_uid
        dataset.SliceThickness, *dataset.PixelSpacing = np.round(grid.spacing, 6).tolist()
        dataset.ImageOrientationPatient = (grid.affine[:3, :3] / grid.spacing).T[:0:-1].ravel().round(6).tolist()
        dataset.ImagePositionPatient = grid.to_world(np.array([z, 0, 0])).round(4).tolist()
        dataset.save_as(directory / f"{z}.dcm", enforce_file_format=True)
    return directory


def _read_with_plastimatch(path: Path, row: Row, labels: LabelMap) -> np.ndarray:
    masks = path.with_name("masks")
    command = ["plastimatch", "convert", "--input", path, "--referenced-ct", row.image, "--output-prefix", masks]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    files = {value: masks / f"{LabelLegend().get_name(value)}.mha" for value in labels.values[1:].tolist()}
    return np.sum([value * (sitk.GetArrayFromImage(sitk.ReadImage(file)) > 0) for value, file in files.items()], 0)


def _describe_agreement(labels: LabelMap, actual: np.ndarray) -> str:
    expected = labels.to_values()
    if np.array_equal(expected, actual):
        return "identical"
    masks = ((expected == value, actual == value) for value in labels.values[1:])
    return f"Dice {min(2 * (first & second).sum() / (first.sum() + second.sum()) for first, second in masks):.4f}"


def _measure_zarr(context: Context) -> list[ResultRow]:
    data, work = context.data_directory / "lucchi", context.work_directory
    model = work / "small.model"
    run_process(PROGRAM, "train", "--images", data / "train.csv", "--out", model, *MODEL_OPTIONS)
    _save_stacks(tifffile.imread(data / "test.tif"), work / "stack.tif", work / "stack.ome.zarr")
    tiff, store = (
        run_process(PROGRAM, "predict", "--model", model, "--images", work / name, "--out", work / out, "--threads", 1)
        for name, out in [("stack.tif", "tiff"), ("stack.ome.zarr", "zarr")]
    )
    labels = zarr.open_array(work / "zarr/stack_labels.ome.zarr/0", mode="r")
    for start in range(0, STACK_SIDE, CHUNK_SIDE):
        expected = tifffile.imread(work / "tiff/stack_labels.tif", key=slice(start, start + CHUNK_SIDE))
        assert np.array_equal(labels[start : start + CHUNK_SIDE], expected)
    ratio = f"{store.cpu_seconds / tiff.cpu_seconds:.2f}x the time"
    measure = "`predict` on a 1-gigavoxel OME-Zarr"
    return [
        ResultRow(f"{measure}, time", f"{store.cpu_seconds:.3g} s", f"from a TIFF: {tiff.cpu_seconds:.3g} s", ratio),
        ResultRow(f"{measure}, peak memory", f"{store.peak_gib:.2f} GiB", f"from a TIFF: {tiff.peak_gib:.2f} GiB"),
    ]


def _save_stacks(source: np.ndarray, tiff_path: Path, zarr_path: Path) -> None:
    shape = (STACK_SIDE,) * 3
    planes = np.pad(source, [(0, 0), *((0, STACK_SIDE - size) for size in source.shape[1:])], "symmetric")
    slices = (planes[z % len(planes)] for z in range(STACK_SIDE))
    tifffile.imwrite(tiff_path, slices, shape=shape, dtype=source.dtype, photometric="minisblack")
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1]}]}
    multiscale = {"axes": [{"name": axis, "type": "space"} for axis in "zyx"], "datasets": [level]}
    group = zarr.create_group(zarr_path, attributes={"ome": {"version": "0.5", "multiscales": [multiscale]}})
    array = group.create_array("0", shape=shape, dtype=source.dtype, chunks=(CHUNK_SIDE,) * 3, dimension_names=[*"zyx"])
    for start in range(0, STACK_SIDE, CHUNK_SIDE):
        array[start : start + CHUNK_SIDE] = planes[np.arange(start, start + CHUNK_SIDE) % len(planes)]
