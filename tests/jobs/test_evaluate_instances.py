import numpy as np
import pytest
import tifffile

from fusion_engine.analysis.object_matching import match_objects
from fusion_engine.core.geometry import Grid
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.volume import Volume
from fusion_engine.imaging.overlap import compute_confusion
from fusion_engine.io.tables import write_table
from fusion_engine.jobs.evaluation.evaluate import evaluate_volumes
from fusion_engine.runtime.errors import InputError
from tests.support.files import read_table


def to_plane(ids):
    return np.tile(np.repeat(np.array(ids, np.uint16), 2), (4, 1))


def to_volume(plane):
    return Volume(plane[None, None, None], Grid.from_spacing((1, *plane.shape)), "a")


TRUTH = to_plane([1, 1, 1, 2, 2, 0, 3, 3, 3, 0, 0, 0, 0])
PREDICTED = to_plane([9, 9, 9, 9, 9, 0, 0, 4, 4, 0, 7, 0, 8])  # one merge and two false objects


@pytest.mark.parametrize(
    ("truth", "predicted", "expected"),
    [
        ([1, 1], [1, 2], (1, 2, 1)),
        ([1, 2], [5, 5], (2, 1, 1)),
        ([1, 1, 1], [1, 0, 0], (1, 1, 0)),
        ([0], [0], (0, 0, 0)),
    ],
)
def test_each_object_matches_at_most_once(truth, predicted, expected):
    assert match_objects(compute_confusion(np.array(truth), np.array(predicted))) == expected


def test_evaluate_instances_prefers_instance_maps_and_counts_missing_as_empty(cli, tmp_path):
    (tmp_path / "out").mkdir()
    tifffile.imwrite(tmp_path / "truth.tif", TRUTH)
    tifffile.imwrite(tmp_path / "out/a_instances.tif", PREDICTED)
    for name in "ab":
        tifffile.imwrite(tmp_path / f"out/{name}_labels.tif", np.minimum(TRUTH, 1))
    write_table(tmp_path / "t.csv", [{"id": name, "image": "truth.tif", "labels": "truth.tif"} for name in "ab"])
    (tmp_path / "names.csv").write_text("label,name\n1,nucleus\n")
    arguments = "--truth t.csv --predictions out --instances --label-names names.csv --out s.csv"
    printed = cli("evaluate", *arguments.split(), cwd=tmp_path, status=1).stdout
    first, second = read_table(tmp_path / "s.csv")
    expected = {"f1_50": 4 / 7, "ap_50": 2 / 5, "count_error": 1, "dice": 14 / 17}
    assert {name: float(first[name]) for name in expected} == pytest.approx(expected)
    assert (first["name"], float(second["f1_50"]), second["count_error"]) == ("nucleus", 0, "-3")
    assert "nucleus" in printed and "f1_50" in printed and "0.2857" in printed


def test_mask_limits_objects_and_binary_mask_is_split_into_regions():
    mask = to_volume(to_plane([1] * 9 + [0] * 4))
    (row,) = evaluate_volumes(to_volume(np.minimum(PREDICTED, 1)), to_volume(TRUTH), mask, instances=True)
    assert (row["truth_objects"], row["predicted_objects"], row["matched_objects"]) == (3, 2, 2)


def test_more_objects_than_the_label_limit():
    ids = np.arange(1, 70_001, dtype=np.uint32).reshape(250, 280).repeat(2, axis=1)
    (row,) = evaluate_volumes(to_volume(ids[::-1] * 3), to_volume(ids), instances=True)
    assert (row["f1_50"], row["truth_objects"]) == (1, 70_000)


def test_evaluate_volumes_names_labels_and_rejects_other_grids():
    rows = evaluate_volumes(to_volume(TRUTH), to_volume(TRUTH), legend=LabelLegend({2: "b"}), annotated_values=(1, 2))
    assert [(row["label"], row["name"], row["dice"]) for row in rows] == [(1, None, 1), (2, "b", 1)]
    with pytest.raises(InputError, match="not on the grid"):
        evaluate_volumes(to_volume(TRUTH[1:]), to_volume(TRUTH))
