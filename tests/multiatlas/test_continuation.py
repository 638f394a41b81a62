"""`prepare` from an earlier library, and with unlabelled images."""

from dataclasses import replace

import numpy as np
import pytest

from fusion_engine.core.orientation import reorient_scan
from fusion_engine.jobs.synthetic_data import write_cohort
from fusion_engine.multiatlas import pseudo_labels
from fusion_engine.multiatlas.corrector import fine_tuning
from fusion_engine.multiatlas.corrector import training as corrector_training
from fusion_engine.multiatlas.library_file import read_library, write_library
from fusion_engine.multiatlas.preparation import change_options, prepare_library
from fusion_engine.multiatlas.stored_library import StoredLibrary
from tests.registration.test_contrast import make_ct
from tests.support.cohorts import FAST_OPTIONS, generate_frame

ATLASES = [reorient_scan(generate_frame(seed, subject=True)) for seed in range(4)]
UNLABELLED = [replace(generate_frame(seed), labels=None) for seed in (8, 9)]


def prepare_with_min_gain(min_gain, stored, **arguments):
    """Prepare in one step per network. A `min_gain` of -1 keeps every stage, and one of 1 keeps none."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corrector_training, "_MIN_DICE_GAIN", min_gain)
        return prepare_library(stored, "fast", 1, **arguments)


@pytest.fixture(scope="module")
def earlier():
    return prepare_with_min_gain(-1, StoredLibrary.from_atlases(ATLASES[1:], FAST_OPTIONS))


@pytest.fixture
def training_sets(monkeypatch):
    """Record the label maps that each network is trained further on, by fold."""
    recorded, fine_tune_network = {}, fine_tuning.fine_tune_network

    def record_examples(network, examples, step_count, fold, advance, is_strong):
        recorded[fold] = [example.labels for example in examples]
        return fine_tune_network(network, examples, step_count, fold, advance, is_strong)

    monkeypatch.setattr(fine_tuning, "fine_tune_network", record_examples)
    return recorded


def measure_weight_change(first, second):
    return np.abs(first.corrector.networks[0].weights[1] - second.corrector.networks[0].weights[1]).max()


@pytest.mark.parametrize("has_folds", [True, False])
def test_added_atlas_trains_earlier_networks_further_without_leaking_a_fold(earlier, training_sets, has_folds):
    stored = earlier if has_folds else replace(earlier, corrector=replace(earlier.corrector, atlas_folds=()))
    continued = prepare_with_min_gain(-1, stored.with_atlases(ATLASES))
    assert [atlas.id for atlas in continued.atlases] == ["1_ED", "2_ED", "3_ED", "0_ED"]
    assert continued.corrector.atlas_folds == (0, 1, 2, 0) and len(continued.corrector.pose.axes) == 4
    assert 0 < measure_weight_change(earlier, continued) < 1e-4
    sizes = [np.count_nonzero(atlas.labels.indices) for atlas in continued.atlases]
    assert list(map(np.count_nonzero, training_sets[0])) == sizes[1:3]
    assert not continued.added_ids


def test_edited_labels_count_as_added_and_survive_saving(earlier, tmp_path):
    edited = replace(ATLASES[2], labels=replace(ATLASES[2].labels, indices=np.roll(ATLASES[2].labels.indices, 1, 1)))
    write_library(tmp_path / "library", earlier.with_atlases([*ATLASES[:2], edited, ATLASES[3]]))
    loaded = read_library(tmp_path / "library")
    assert loaded.added_ids == {"0_ED", "2_ED"} and loaded.corrector.atlas_folds == (0, 1, 2)


def test_other_labels_or_settings_discard_the_training(earlier):
    relabelled = [replace(atlas, labels=atlas.labels.replace_values({3: 4})) for atlas in ATLASES]
    assert earlier.with_atlases(relabelled).corrector is None
    assert change_options(earlier, {"atlas_count": 1}).corrector is None
    assert change_options(earlier, FAST_OPTIONS).corrector is earlier.corrector


@pytest.mark.parametrize(("min_gain", "expected_count"), [(-1, 2), (1, 0)])
def test_self_training_is_kept_only_if_it_gains(earlier, training_sets, min_gain, expected_count, monkeypatch):
    monkeypatch.setattr(pseudo_labels, "_MAX_DICE_DEFICIT", 1)
    trained = prepare_with_min_gain(min_gain, earlier, unlabelled=UNLABELLED)
    assert len(training_sets[0]) == 4
    assert trained.report["unlabelled_images"] == expected_count
    assert (measure_weight_change(earlier, trained) > 0) == (expected_count > 0)


def test_noise_and_images_of_atlas_subjects_are_not_learned_from(earlier):
    noise = np.random.default_rng(0).random(UNLABELLED[0].grid.shape, np.float32)
    scans = [
        replace(UNLABELLED[0], channels=(replace(UNLABELLED[0].image, voxels=noise),)),
        replace(ATLASES[1], labels=None, subject=None),
        replace(UNLABELLED[1], subject="2"),
        UNLABELLED[0],
    ]
    assert len(pseudo_labels.select_trusted_frames(earlier.build_library(), scans)) == 1


def test_command_continues_library_and_reports_unused_images(cli, earlier, tmp_path):
    write_library(tmp_path / "old", earlier)
    more, images = (
        write_cohort(tmp_path / "more.csv", ATLASES[:1]),
        write_cohort(tmp_path / "t.csv", [generate_frame(8)]),
    )
    (tmp_path / "names.csv").write_text("label,name\n2,Myocardium\n")
    sources = "--atlases", tmp_path / "old", "--atlases", more, "--unlabelled-images", images
    result = cli(
        "prepare", *sources, "--label-names", tmp_path / "names.csv", "--training-steps", 0, "--out", tmp_path / "new"
    )
    assert "continuing from" in result.stderr
    assert all(text in result.stdout for text in ("contains 4 atlases", "gained no Dice", "label 2 (Myocardium)"))
    assert measure_weight_change(earlier, read_library(tmp_path / "new")) == 0


def test_training_from_start_chooses_settings_again_but_keeps_given_ones(tmp_path):
    atlases = [make_ct(seed) for seed in range(2)]
    write_library(tmp_path / "old", prepare_library(StoredLibrary.from_atlases(atlases, FAST_OPTIONS), "fast", 0))
    stored = read_library(tmp_path / "old")
    assert stored.options.keys() >= {"slicewise", "hounsfield"}
    assert change_options(stored, {"hounsfield": True}).drop_training().options == FAST_OPTIONS | {"hounsfield": True}


@pytest.mark.parametrize(("trained_count", "is_kept"), [(2, False), (3, True)])
def test_calibration_of_two_atlases_is_not_applied_to_more(earlier, trained_count, is_kept):
    library = replace(earlier, atlases=ATLASES[1 : 1 + trained_count]).with_atlases(ATLASES).build_library()
    assert library.corrector is earlier.corrector and library.calibration.is_fitted == is_kept
