from statistics import fmean

import pytest


@pytest.mark.parametrize(
    ("data_set", "atlases", "min_dice"),
    [
        ("acdc", "atlases.csv", 0.886),
        ("hippocampus", "atlases_20.csv", 0.881),
        ("brain", "atlases.csv", 0.724),
        ("prostate", "atlases.csv", 0.775),
        ("head_neck", "atlases.csv", 0.742),
    ],
)
def test_segment_reaches_mean_dice(data_set, atlases, min_dice, find_data_set, cli, compute_mean_scores, tmp_path):
    targets = find_data_set(data_set) / "targets.csv"
    cli("segment", "--atlases", find_data_set(data_set) / atlases, "--targets", targets, "--out", tmp_path / "out")
    assert fmean(compute_mean_scores(targets, tmp_path / "out", "dice").values()) >= min_dice
