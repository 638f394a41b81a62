import dask.array as da
import numpy as np
import pytest

from fusion_engine.api import estimator_dask
from fusion_engine.api.estimator_classifier import PixelClassifier
from fusion_engine.runtime.errors import InputError
from tests.pixel_classification.samples import create_blobs, fit_model


@pytest.fixture(scope="module", params=["unet", "kb"])
def model(request):
    image, labels = create_blobs(0, (4, 32, 32))
    if request.param == "unet":
        return PixelClassifier(training_steps=10, neighbours=[1], step=1).fit(image, labels)
    return fit_model(image, labels, neighbours=[1])


def test_overlapping_blocks_give_the_result_of_the_whole_array(model, monkeypatch):
    monkeypatch.setattr(estimator_dask, "_MAX_SIDE", 300)
    monkeypatch.setattr(estimator_dask, "_MIN_BLOCK_PIXELS", 1)
    image = create_blobs(1, (7, 20, 290))[0] * np.linspace(1, 2, 290, dtype=np.float32)
    mask = image > 120
    result = model.predict_proba(da.from_array(image, (2, 10, 50)), mask)
    assert result.numblocks[0] > 1
    np.testing.assert_allclose(result.compute(), model.predict_proba(image, mask), atol=1e-4)


def test_large_slices_are_tiled_with_one_intensity_scale(model, monkeypatch):
    monkeypatch.setattr(estimator_dask, "_MAX_SIDE", 400)
    image = np.tile(create_blobs(1, (2, 20, 350))[0], 2)
    image[..., :300] = image[..., :300] / 10 + 90  # the first tile has far less contrast than the slice
    result = model.predict(da.from_array(image, 100))
    assert result.numblocks[2] == 2
    assert np.mean(result.compute() == model.predict(image)) > 0.99


def test_nothing_is_computed_before_compute(model):
    image = da.zeros((4, 32, 32)).map_blocks(lambda _: pytest.fail("a chunk was read"), meta=np.empty((0, 0, 0)))
    assert model.predict(image).shape == (4, 32, 32)
    assert model.predict_proba(image[0]).shape == (32, 32, 2)
    with pytest.raises(InputError, match="mask"):
        model.predict(image, np.ones((32, 31)))


@pytest.mark.parametrize("axes", ["TYXC", "CYX"])
def test_axes_are_those_of_a_numpy_array(axes):
    images, labels = map(np.stack, zip(*map(create_blobs, range(2))))
    images = np.stack([images, -images], axis=-1) * np.array([1, 0.1])[:, None, None, None]
    images = images if axes == "TYXC" else np.moveaxis(images, -1, 1)  # a batch
    model = fit_model(images, labels, axes=axes)
    result = model.predict(da.from_array(images))
    assert result.dtype == np.uint8
    assert np.array_equal(result.compute(), model.predict(images))
