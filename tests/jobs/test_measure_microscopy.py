import numpy as np
import PIL.Image
import pytest
import tifffile

from fusion_engine.analysis.clinical import CardiacLabels
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.io.reading import read_volume
from fusion_engine.io.tables import write_table
from fusion_engine.jobs.evaluation import volume_curves
from fusion_engine.jobs.evaluation.measure import measure_labels, measure_volume
from tests.jobs.test_measure import ROLES, build_heart_labels, write_nifti
from tests.support.files import read_table

PLANE = np.pad(np.full((4, 10), 3, np.uint8), 2)


def write_tiff(path, values, axes):
    tifffile.imwrite(path, values, imagej=True, resolution=(2, 2), metadata={"unit": "um", "spacing": 3, "axes": axes})


@pytest.mark.parametrize(
    ("axes", "column", "expected"),
    [("YX", "area_um2", [10]), ("TYX", "area_um2", [10, 10]), ("ZYX", "volume_um3", [60])],
)
def test_microscopic_sizes_are_in_micrometres(tmp_path, axes, column, expected):
    write_tiff(tmp_path / "a.tif", PLANE if axes == "YX" else np.stack([PLANE] * 2), axes)
    rows = measure_labels(tmp_path / "a.tif", CardiacLabels())
    assert [row[column] for row in rows] == pytest.approx(expected)
    assert [row[column] for row in measure_volume(read_volume(tmp_path / "a.tif"))] == pytest.approx(expected)


def test_plot_has_names_and_the_unit_of_the_table(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(volume_curves, "plot_volume_curves", lambda path, *rest: calls.append((path.touch(), *rest)))
    write_tiff(tmp_path / "a.tif", np.stack([PLANE] * 2), "TYX")
    (tmp_path / "names.csv").write_text("label,name\n3,nucleus\n")
    measure_labels(tmp_path / "a.tif", CardiacLabels(), plot=tmp_path / "p.png", label_names=tmp_path / "names.csv")
    assert calls == [(None, {"a": {"nucleus": pytest.approx([10, 10])}}, "area_um2")]


def test_default_resolution_is_no_calibration(tmp_path):
    PIL.Image.fromarray(PLANE).save(tmp_path / "a.tif", dpi=(72, 72))
    assert measure_labels(tmp_path / "a.tif", CardiacLabels())[0]["area_px"] == 40


def test_measure_prints_names_and_areas_but_no_millilitres(cli, tmp_path):
    write_tiff(tmp_path / "a.tif", PLANE, "YX")
    (tmp_path / "names.csv").write_text("label,name\n3,nucleus\n")
    printed = cli("measure", "a.tif", "--label-names", "names.csv", "--out", "m.csv", cwd=tmp_path).stdout
    assert "nucleus" in printed and "area_um2" in printed and "volume_ml" not in printed
    (row,) = read_table(tmp_path / "m.csv")
    assert (row["name"], row["voxels"], "volume_ml" in row) == ("nucleus", "40", True)


def test_measure_volume_gives_names_and_heart_function(tmp_path):
    write_nifti(tmp_path / "a.nii", [build_heart_labels(10), build_heart_labels(5)])
    volume = read_volume(tmp_path / "a.nii")
    assert [row["name"] for row in measure_volume(volume, LabelLegend({20: "wall"}))] == [None, "wall", None] * 2
    assert measure_volume(volume, roles=ROLES)[0]["ef_percent"] == pytest.approx(75)


@pytest.mark.parametrize("source", [".", "a_labels.nii"])
@pytest.mark.parametrize("case_status", ["ok", "suspect"])
def test_measure_carries_case_and_structure_statuses(tmp_path, source, case_status):
    write_nifti(tmp_path / "a_labels.nii", build_heart_labels(5))
    case = {"id": "a", "status": case_status, "message": "cut" * (case_status != "ok")}
    write_table(tmp_path / "summary.csv", [case | {"image": "a_labels.nii", "labels": "a_labels.nii", "run": "r"}])
    structures = [(10, 0.9, "ok", ""), (20, 0.3, "suspect", "uncertain"), (40, None, "suspect", "missing")]
    columns = "id", "label", "predicted_dice", "status", "message"
    write_table(tmp_path / "structures.csv", [dict(zip(columns, ("a", *cells))) for cells in structures])
    rows = {row["label"]: row for row in measure_labels(tmp_path / source, CardiacLabels())}
    assert [row["status"] for row in rows.values()] == [case_status, "suspect", case_status, "suspect"]
    assert (rows[10]["structure_status"], rows[20]["predicted_dice"], rows[40]["voxels"]) == ("ok", 0.3, 0)
    assert rows[20]["message"] == ("uncertain" if case_status == "ok" else "cut; uncertain")
    (heart,) = measure_labels(tmp_path / source, ROLES)
    assert heart["status"] == "suspect" and ("uncertain" if case_status == "ok" else "cut") in heart["message"]
