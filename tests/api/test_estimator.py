import pickle
from dataclasses import fields

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

import fusion_engine as fe
from fusion_engine.boosting.settings import BoostSettings
from tests.boosting.synthetic import FAST_SETTINGS, compute_min_jaccard, create_example

VALUES = np.array([0, 7, 614454277])
IMAGES = [create_example(seed).channels[0, 0] for seed in range(4)]
LABELS = [VALUES[create_example(seed).labels[0]] for seed in range(4)]


@pytest.fixture(scope="module")
def estimator():
    for array in IMAGES + LABELS:
        array.flags.writeable = False
    return fe.KernelBoost(**FAST_SETTINGS).fit(IMAGES[:3], LABELS[:3])


def test_output_type_matches_input_type(estimator):
    predicted = estimator.predict(IMAGES[3])
    assert compute_min_jaccard(predicted, LABELS[3]) > 0.7
    assert np.array_equal(estimator.predict(IMAGES[2:])[1], predicted)
    assert np.array_equal(estimator.predict(np.array(IMAGES[2:])[:, None])[1, 0], predicted)
    image = sitk.GetImageFromArray(IMAGES[3])
    assert np.array_equal(sitk.GetArrayFromImage(estimator.predict(image)), predicted)
    assert np.array_equal(estimator.classes_[estimator.predict_proba(IMAGES[3]).argmax(axis=-1)], predicted)
    assert 0.7 < estimator.score(IMAGES[3:], LABELS[3:]) < 1


def test_prediction_is_invariant_to_storage_order(estimator):
    volume = nib.Nifti1Image(np.dstack(IMAGES[2:]), np.diag([1, 1, 5, 1.0]))
    orientation = np.array([[2, -1], [0, 1], [1, -1]])
    expected = estimator.predict(volume).as_reoriented(orientation)
    assert np.array_equal(estimator.predict(volume.as_reoriented(orientation)).dataobj, expected.dataobj)


def test_estimator_follows_scikit_learn_conventions(estimator):
    copy = clone(estimator)
    assert copy.get_params() == estimator.get_params()
    with pytest.raises(NotFittedError):
        copy.predict(IMAGES[0])
    assert repr(fe.KernelBoost().set_params(method="kb")) == "KernelBoost(method='kb')"
    assert cross_val_score(copy.set_params(method="ikb"), IMAGES, LABELS, cv=2).min() > 0.6
    restored = pickle.loads(pickle.dumps(estimator))
    assert np.array_equal(restored.predict(IMAGES[3]), estimator.predict(IMAGES[3]))


def test_every_setting_is_a_parameter_with_the_same_default():
    parameters = fe.KernelBoost().get_params()
    parameters["seed"] = parameters["random_state"]
    assert all(parameters[field.name] == field.default for field in fields(BoostSettings))


def test_save_and_load_preserve_predictions(estimator, tmp_path):
    estimator.save(tmp_path / "cells")
    loaded = fe.KernelBoost.load(tmp_path / "cells")
    assert np.array_equal(loaded.predict_proba(IMAGES[3]), estimator.predict_proba(IMAGES[3]))
    assert loaded.kernel_picture() == estimator.kernel_picture()


def test_fit_accepts_color_images_and_scribbles_without_label_zero():
    def create_color_image(seed):
        noise = np.random.default_rng(seed).normal(size=IMAGES[0].shape)
        return np.dstack([noise, IMAGES[seed], -noise])

    scribbles = [np.where(np.arange(110) % 5 == 0, create_example(n).labels[0] + 1, 0) for n in range(3)]
    model = fe.KernelBoost(**FAST_SETTINGS, axes="YXC", unlabelled=0)
    model.fit([create_color_image(seed) for seed in range(3)], scribbles)
    assert model.classes_.tolist() == [1, 2, 3]
    mask = np.indices(IMAGES[3].shape)[0] >= 10
    predicted = model.predict(create_color_image(3), mask)
    assert compute_min_jaccard(predicted[mask], create_example(3).labels[0][mask] + 1) > 0.65
    assert not predicted[~mask].any()


def test_fit_rejects_mismatched_input():
    with pytest.raises(fe.InputError, match="2 images, but 1 label maps"):
        fe.KernelBoost().fit(IMAGES[:2], LABELS[:1])
    with pytest.raises(fe.InputError, match="labels 0"):
        fe.KernelBoost().fit(IMAGES[0], LABELS[0][1:])
    with pytest.raises(fe.InputError, match="no training images"):
        fe.KernelBoost().fit([], [])


def test_distribution_shift_logs_warning(estimator, caplog):
    estimator.predict(IMAGES[3])
    assert not caplog.records
    estimator.predict(np.add.outer(np.arange(90.0), np.arange(110.0)))
    assert "image 0 is probably blurred" in caplog.text
