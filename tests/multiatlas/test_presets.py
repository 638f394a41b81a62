"""A preset sets the effort of `prepare`, and the number of atlases that a library with networks fuses."""

from dataclasses import replace

import pytest

from fusion_engine.core.orientation import reorient_scan
from fusion_engine.jobs.synthetic_data import generate_heart
from fusion_engine.multiatlas import training
from fusion_engine.multiatlas.corrector import training as corrector_training
from fusion_engine.multiatlas.library import Library
from fusion_engine.multiatlas.presets import PRESETS
from tests.support.cohorts import FAST_OPTIONS, generate_frame


@pytest.mark.parametrize(
    ("options", "min_gain", "expected_count"), [({}, -1, 2), ({"atlas_count": 3}, -1, 3), ({}, 1, 40)]
)
def test_atlas_count_of_preset_applies_only_with_networks_and_no_setting(
    options, min_gain, expected_count, monkeypatch
):
    monkeypatch.setattr(corrector_training, "_MIN_DICE_GAIN", min_gain)  # keep every stage, or none
    atlases = [reorient_scan(generate_heart(seed)) for seed in range(3)]
    library = Library.from_atlases(atlases, options | {"registration": "affine", "method": "mv"})
    trained, report = training.train_library(library, atlases, range(3), 1, replace(PRESETS["fast"], atlas_count=2))
    assert trained.settings.registration.atlas_count == expected_count
    assert "networks" in report["stages"] and "KernelBoost" not in report["stages"]


def test_prepare_rejects_unknown_preset(cli, cohort, tmp_path):
    result = cli(
        "prepare", "--atlases", cohort / "atlases.csv", "--out", tmp_path / "out", "--preset", "best", status=2
    )
    assert "fast, default, accurate" in result.stderr


def test_rejected_networks_leave_calibration_of_full_atlas_count(monkeypatch):
    monkeypatch.setattr(corrector_training, "_MIN_DICE_GAIN", 1)
    atlases = [reorient_scan(generate_frame(seed)) for seed in range(4)]
    library, preset = Library.from_atlases(atlases, FAST_OPTIONS), replace(PRESETS["fast"], atlas_count=1)
    rejected, untrained = (training.train_library(library, atlases, range(4), steps, preset)[0] for steps in (1, 0))
    assert rejected.calibration.to_dict() == untrained.calibration.to_dict()
