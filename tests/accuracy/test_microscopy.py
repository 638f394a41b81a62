"""The floors lie just under the figures of docs/benchmarks/microscopy.md, as plain IoU with no border ignored."""

import pytest


@pytest.mark.parametrize(
    ("data_set", "preset", "min_iou"),
    [
        ("nih3t3", "fast", {1: 0.908}),
        ("lucchi", "fast", {1: 0.78}),
        ("vnc", "fast", {1: 0.735, 2: 0.69}),
        ("lucchi", "default", {1: 0.86}),  # the default takes minutes, so it runs on the set with the most choices
    ],
)
def test_train_and_predict_reach_iou(data_set, preset, min_iou, find_data_set, cli, compute_mean_scores, tmp_path):
    train, test = (find_data_set(data_set) / name for name in ("train.csv", "test.csv"))
    cli("train", "--images", train, "--out", tmp_path / "model", "--preset", preset)
    cli("predict", "--model", tmp_path / "model", "--images", test, "--out", tmp_path / "out")
    scores = compute_mean_scores(test, tmp_path / "out", "jaccard")
    assert all(scores[label] >= floor for label, floor in min_iou.items()), scores
