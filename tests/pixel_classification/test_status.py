from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter, zoom

import fusion_engine as fe
from fusion_engine.boosting.prediction.slab import Slab
from fusion_engine.io.archive import load_archive, save_archive
from fusion_engine.pixel_classification import model_file
from fusion_engine.pixel_classification.status import training
from fusion_engine.pixel_classification.status.check import StatusCheck
from fusion_engine.pixel_classification.status.evidence import UNPREDICTED, LabelSums
from fusion_engine.runtime.errors import InputError
from tests.boosting.synthetic import create_nuclei

RNG = np.random.default_rng(0)
TRAINING = [create_nuclei(seed) for seed in range(2)]
IMAGE = create_nuclei(7).channels[0, 0]
UNSUITABLE_IMAGES = {
    "inverted": IMAGE.max() - IMAGE,
    "more magnified": zoom(IMAGE[8:56, 8:56], 4),
    "less magnified": zoom(gaussian_filter(create_nuclei(8, 512).channels[0, 0], 1.5), 0.25),
    "blank": RNG.normal(20, 1, IMAGE.shape),
    "another modality": np.sin(np.add.outer(np.arange(192), np.arange(192)) / 2),
}


def fit_estimator(estimator):
    return estimator.fit([example.channels[0, 0] for example in TRAINING], [example.labels[0] for example in TRAINING])


@pytest.fixture(scope="module")
def kernelboost():
    return fit_estimator(fe.KernelBoost(method="ikb", trees=40, samples=4000))


@pytest.fixture(scope="module")
def network():
    return fit_estimator(fe.PixelClassifier(method="unet", training_steps=30))


@pytest.mark.parametrize("learner", ["kernelboost", "network"])
def test_suitable_images_are_not_flagged(learner, request, caplog):
    estimator = request.getfixturevalue(learner)
    estimator.predict([IMAGE, 5 * IMAGE.T + 100, IMAGE[:100], create_nuclei(8, 320).channels[0, 0]])
    estimator.predict(IMAGE, masks=np.indices(IMAGE.shape)[1] > 90)
    assert not caplog.records


@pytest.mark.parametrize("cause", UNSUITABLE_IMAGES)
def test_message_names_the_cause(kernelboost, cause, caplog):
    kernelboost.predict(UNSUITABLE_IMAGES[cause])
    assert cause in caplog.text


@pytest.mark.parametrize("cause", ["inverted", "less magnified", "blank"])
def test_network_flags_unsuitable_image(network, cause, caplog):
    network.predict(UNSUITABLE_IMAGES[cause])
    assert "training images" in caplog.text or "blank" in caplog.text


def test_absolute_intensity_model_flags_darker_image(caplog):
    estimator = fit_estimator(fe.KernelBoost(method="kb", trees=40, samples=4000, normalise=False, augment=False))
    estimator.predict(IMAGE / 4)
    assert "much darker" in caplog.text


def test_one_unsuitable_frame_flags_the_time_lapse(kernelboost, caplog, monkeypatch):
    monkeypatch.setattr(kernelboost, "axes", "TYX")
    kernelboost.predict(np.array([IMAGE, UNSUITABLE_IMAGES["inverted"], IMAGE]))
    assert "inverted" in caplog.text


@pytest.mark.parametrize("learner", ["kernelboost", "network"])
def test_calibration_round_trips_and_is_validated(learner, request, tmp_path):
    model, path = request.getfixturevalue(learner).model_, tmp_path / "model"
    model_file.save_model(path, model)
    np.testing.assert_equal(vars(model_file.load_model(path).calibration), vars(model.calibration))
    metadata, arrays = load_archive(path, model_file.KIND, model_file.VERSION, {})
    save_archive(path, model_file.KIND, model_file.VERSION, metadata, dict(arrays) | {"status/center": np.zeros(3)})
    with pytest.raises(InputError, match="status center"):
        model_file.load_model(path)


def test_model_without_calibration_compares_noise(kernelboost, caplog, monkeypatch):
    monkeypatch.setattr(kernelboost, "model_", replace(kernelboost.model_, calibration=None))
    kernelboost.predict(IMAGE)
    assert not caplog.records
    kernelboost.predict(UNSUITABLE_IMAGES["blank"])
    assert "much noisier" in caplog.text


def test_held_out_windows_raise_the_threshold(kernelboost, monkeypatch):
    monkeypatch.setattr(training, "_MAX_WINDOWS", 1)
    examples = [replace(example, mask=None) for example in TRAINING]
    assert training.calibrate_status(kernelboost.model_.learner, examples).threshold == 0
    examples[1] = replace(examples[1], channels=-examples[1].channels)
    assert training.calibrate_status(kernelboost.model_.learner, examples).threshold > 3


@pytest.mark.parametrize("reverse", [False, True])
def test_window_is_read_from_the_most_typical_slice(kernelboost, reverse):
    model, example, slices_read = kernelboost.model_, TRAINING[0], []

    def read_slices(start, stop):
        slices_read.append(start)
        return example

    labels = np.zeros((5, 192, 192), np.uint8)
    labels[1] = example.labels[0]
    slabs = [Slab(part, None, None, np.full(part.shape, 250, np.uint8)) for part in np.split(labels, [2])]
    check = StatusCheck(model.learner, model.calibration, read_slices, labels.shape)
    assert all(slab.confidence is None for slab in check.observe_slabs(slabs[:: 1 - 2 * reverse], reverse))
    assert not check.describe_problem()
    assert slices_read[0] == 1


def test_label_sums_match_hand_count():
    labels, confidence = np.array([[0, 0, 1], [0, UNPREDICTED, 1]]), np.array([[255, 204, 153], [255, 0, 255]])
    np.testing.assert_allclose(
        LabelSums.from_slice(labels, confidence, 3), [[3, 2, 0], [0.2, 0.4, 0], [3, 2, 0]], 0, 1e-9
    )
