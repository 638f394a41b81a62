import numpy as np
import PIL.Image
import pytest
import tifffile
from skimage.measure import regionprops

import fusion_engine as fe
from fusion_engine.analysis import object_properties
from fusion_engine.analysis.size_units import SizeUnit
from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Image
from fusion_engine.io.label_legends import read_legend
from fusion_engine.io.reading import read_volume
from fusion_engine.io.tables import write_table
from fusion_engine.io.writing import write_image
from fusion_engine.jobs.evaluation.evaluate import evaluate_predictions
from tests.oracles.objects import draw_balls
from tests.pixel_classification.samples import create_discs, fit_model, run_prediction, save_imagej, save_ome
from tests.support.files import read_table


@pytest.fixture(scope="module")
def disc_model(tmp_path_factory):
    """A model without instance training, for discs that are brighter than their background."""
    image, ids = create_discs(0, [150] * 9)
    path = tmp_path_factory.mktemp("model") / "discs.model"
    fit_model(image, ids > 0, normalise=False).save(path)
    return path


def create_cells(seed, depth=1):
    """Return an image and the ids of confluent cells, which only their dark membranes separate."""
    from skimage.segmentation import find_boundaries

    rng, shape = np.random.default_rng(seed), (depth, 60, 80)
    lattice = np.indices((max(1, depth // 10), 3, 4)).reshape(3, -1).T * 20 + 10
    ids = draw_balls(shape, (lattice + rng.uniform(-3, 3, lattice.shape)) * [0.5 * (depth > 1), 1, 1], 14, 2)
    image = 20 + 100 * (ids > 0) * ~find_boundaries(ids) + rng.normal(0, 5, shape)
    return image.astype(np.float32).squeeze(), ids.squeeze()


@pytest.mark.parametrize("depth", [1, 20])
def test_instance_training_separates_confluent_cells(cli, tmp_path, depth):
    for name, (image, ids) in {"train": create_cells(0, depth), "test": create_cells(1, depth)}.items():
        tifffile.imwrite(tmp_path / f"{name}.tif", image)
        tifffile.imwrite(tmp_path / f"{name}_ids.tif", ids.astype(np.uint16) * 7)
        write_table(tmp_path / f"{name}.csv", [{"image": f"{name}.tif", "labels": f"{name}_ids.tif"}])
    (tmp_path / "names.csv").write_text("label,name\n1,=cell\n")
    options = "--instances --label-names names.csv --method kb --trees 30 --samples 3000 --no-augment"
    cli("train", "--images", "train.csv", "--out", "model", *options.split(), cwd=tmp_path)
    summary = run_prediction(tmp_path / "model", tmp_path / "test.csv", tmp_path / "out", probabilities=True)
    (result,) = evaluate_predictions(tmp_path / "test.csv", tmp_path / "out", instances=True)
    assert result.objects.f1 > 0.9 and result.comparison.labels[1]["dice"] > 0.95
    rows = read_table(tmp_path / "out/objects.csv")
    assert int(summary["object_count"]) == len(rows) == result.objects.predicted
    assert {(row["id"], row["label"], row["name"]) for row in rows} == {("test", "1", "=cell")}
    assert ",'=cell," in (tmp_path / "out/objects.csv").read_text()
    assert np.unique(tifffile.imread(tmp_path / "out/test_labels.tif")).tolist() == [0, 1]
    assert sorted(path.stem[-1] for path in tmp_path.glob("out/*probability*")) == ["0", "1"]
    assert read_legend(tmp_path / "out/label_colors.txt").names == {1: "=cell"}


@pytest.mark.parametrize("shape", [(1, 30, 41), (9, 20, 23)])
def test_properties_match_regionprops(monkeypatch, shape):
    monkeypatch.setattr(object_properties, "_BAND_PIXELS", 200)
    rng, spacing = np.random.default_rng(0), (3e-3, 1e-3, 5e-4)
    ids = draw_balls(shape, [(shape[0] // 2, 9, 8), (shape[0] // 2, 11, 16), (0, 0, 22)], 6, 2)
    grid, intensities = Grid.from_spacing(shape, spacing), rng.random(shape, np.float32)
    properties = object_properties.ObjectProperties(11, 3, shape, 1)
    for z, plane in enumerate(ids):
        properties.add_slice(z, np.where(plane, plane + 10, 0), [Image(intensities[z, None], grid)])
    unit = SizeUnit.from_pixel_size(grid, spacing)
    columns = properties.to_columns(unit, [""])
    regions = regionprops(ids.squeeze(), intensities.squeeze(), spacing=unit.spacing)
    names = {"area": "area_um2" if shape[0] == 1 else "volume_um3", "intensity_mean": "mean_intensity"}
    names |= {"axis_major_length": "major_axis_um", "axis_minor_length": "minor_axis_um"}
    names |= {"equivalent_diameter_area": "diameter_um"} | ({"eccentricity": "eccentricity"} if shape[0] == 1 else {})
    for name, column in names.items():
        np.testing.assert_allclose(columns[column], [region[name] for region in regions], rtol=1e-5, err_msg=column)
    centroids = [columns[f"centroid_{'zyx'[axis]}_um"] for axis in unit.axes]
    np.testing.assert_allclose(np.transpose(centroids), [region.centroid for region in regions])
    assert columns["touches_border"].tolist() == [0, shape[0] > 1, 1]


def test_objects_are_measured_in_every_channel_and_joined_over_rows(tmp_path):
    (image, ids), (other, _) = create_discs(0, [150] * 9), create_discs(1, [150] * 5)
    save_ome(tmp_path / "train.ome.tif", {"DAPI": image})
    fit_model(tmp_path / "train.ome.tif", ids > 0, normalise=False).save(tmp_path / "model")
    marker = np.full_like(other, 7)
    marker[::2, ::3] = np.nan
    save_ome(tmp_path / "a.ome.tif", {"GFP": marker, "DAPI": other})
    save_ome(tmp_path / "empty.ome.tif", {"DAPI": create_discs(2, [])[0]})
    write_table(tmp_path / "m.csv", [{"image": f"{name}.ome.tif"} for name in ("empty", "a", "train")])
    run_prediction(tmp_path / "model", tmp_path / "m.csv", tmp_path / "out", instances=True, overlay=True)
    assert [row["object_count"] for row in read_table(tmp_path / "out/summary.csv")] == ["0", "5", "9"]
    rows = read_table(tmp_path / "out/objects.csv")
    assert [(row["id"], int(row["object"])) for row in rows[3:7]] == [("a", 4), ("a", 5), ("train", 1), ("train", 2)]
    assert {row["mean_intensity_GFP"] for row in rows} == {"7", ""}
    assert all(140 < float(row["mean_intensity_DAPI"]) < 160 and row["area_px"] == row["voxels"] for row in rows)


def test_frames_have_their_own_objects_and_unique_ids(disc_model, tmp_path):
    save_imagej(tmp_path / "a.tif", np.stack([create_discs(1, [150] * 3)[0]] * 2), 0.5, axes="TYX")
    run_prediction(disc_model, tmp_path / "a.tif", tmp_path / "out", instances=True)
    rows, ids = read_table(tmp_path / "out/objects.csv"), tifffile.imread(tmp_path / "out/a_instances.tif")
    assert [row["frame"] for row in rows] == list("111222")
    assert [float(row["area_um2"]) for row in rows] == (np.bincount(ids.ravel())[1:] / 4).tolist()


def test_more_objects_than_png_stores_are_written_as_tiff(disc_model, tmp_path):
    cell = np.pad(np.full((4, 4), 150, np.uint8), 1, constant_values=20)
    PIL.Image.fromarray(np.tile(cell, (260, 260)) + np.eye(1560, dtype=np.uint8)).save(tmp_path / "a.png")
    summary = run_prediction(disc_model, tmp_path / "a.png", tmp_path / "out", instances=True, min_area=0)
    assert (summary["labels"], summary["instances"]) == ("a_labels.png", "a_instances.tif")
    assert tifffile.imread(tmp_path / "out/a_instances.tif").max() == int(summary["object_count"]) > 65_535


def test_instance_map_never_replaces_an_input(disc_model, tmp_path):
    image, ids = create_discs(1, [150] * 3)
    tifffile.imwrite(tmp_path / "a.tif", image)
    tifffile.imwrite(tmp_path / "a_instances.tif", ids)
    write_table(tmp_path / "m.csv", [{"image": "a.tif", "labels": "a_instances.tif"}])
    assert "a_instances.tif is a" in run_prediction(disc_model, tmp_path / "m.csv", tmp_path, instances=True)["message"]
    assert np.array_equal(tifffile.imread(tmp_path / "a_instances.tif"), ids)


def test_objects_far_smaller_than_in_training_are_not_dropped_silently(disc_model, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.tile(create_discs(1, [150] * 9)[0][::2, ::2], (2, 2)))
    summary = run_prediction(disc_model, tmp_path / "a.tif", tmp_path / "default", instances=True)
    assert summary["status"] == "suspect" and int(summary["object_count"]) < 36
    summary = run_prediction(disc_model, tmp_path / "a.tif", tmp_path / "set", instances=True, min_area=10)
    assert int(summary["object_count"]) == 36 and "--min-area" not in summary["message"]


def test_min_area_needs_instances(disc_model, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", create_discs(1, [150])[0])
    with pytest.raises(fe.FusionEngineError, match="pass --instances"):
        run_prediction(disc_model, tmp_path / "a.tif", tmp_path / "out", min_area=5)


def test_ome_zarr_is_written_on_request_and_for_its_own_format(disc_model, tmp_path):
    image, ids = create_discs(1, [150] * 3)
    save_imagej(tmp_path / "a.tif", image, 0.5)
    write_image(tmp_path / "b.ome.zarr", image[None], read_volume(tmp_path / "a.tif"))
    for name, options in ("a.tif", {"format": "ome-zarr"}), ("b.ome.zarr", {}):
        summary = run_prediction(disc_model, tmp_path / name, tmp_path / name[0], instances=True, **options)
        assert (summary["labels"], summary["instances"]) == (
            f"{name[0]}_labels.ome.zarr",
            f"{name[0]}_instances.ome.zarr",
        )
        tifffile.imwrite(tmp_path / "truth.tif", ids)
        write_table(tmp_path / "truth.csv", [{"image": name, "labels": "truth.tif"}])
        (result,) = evaluate_predictions(tmp_path / "truth.csv", tmp_path / name[0], instances=True)
        assert result.objects == (3, 3, 3)
        assert "area_um2" in read_table(tmp_path / name[0] / "objects.csv")[0]


def test_few_unlike_objects_do_not_silently_train_as_classes(caplog):
    image, ids = create_discs(0, [80, 160, 240])
    assert fit_model(image, ids).classes_.tolist() == [0, 1, 2, 3]
    assert "--instances" in caplog.text
