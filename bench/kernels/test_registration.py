"""The steps of registration, on a group of slices and on a volume."""

import numpy as np
import pytest
from skimage.metrics import normalized_mutual_information

from fusion_engine.imaging.intensity import match_histogram, standardize_in_place
from fusion_engine.imaging.resampling import resample_labels, resample_volumes, resize_volumes
from fusion_engine.imaging.similarity import compute_nmi
from fusion_engine.imaging.smoothing import make_gaussian_taps, smooth_gaussian, smooth_in_place
from fusion_engine.registration.deformation.multiresolution import PyramidRegistration
from fusion_engine.registration.deformation.mutual_information import compute_nmi_gradient
from fusion_engine.registration.deformation.pyramid import Level, build_pyramid, warp_images
from fusion_engine.registration.settings import RegistrationSettings
from tests.oracles import resampling as oracle

SHIFT = 2  # voxels along x, from the fixed image to the moving one
IDENTITY = np.eye(4)


@pytest.fixture(params=[((5, 112, 112), True), ((64, 64, 64), False)], ids=["slices", "volume"])
def level(request) -> Level:
    shape, slicewise = request.param
    fixed = standardize_in_place(smooth_gaussian(np.random.default_rng(0).random((1, *shape)), (2, 2, 2)))
    return Level(fixed, np.ones_like(fixed[0]), slicewise)


@pytest.fixture
def moving(level: Level):
    return np.roll(level.fixed[0], SHIFT, axis=-1)


@pytest.fixture
def field(moving, level: Level):
    return np.stack([4 * moving] * level.dimensions)


def test_smoothing(benchmark, field, level: Level):
    taps, smoothed = make_gaussian_taps(level.expand_to_axes(2)), np.empty_like(field)

    def reset_input():
        smoothed[...] = field

    benchmark.pedantic(lambda: smooth_in_place(smoothed, taps), setup=reset_input, rounds=100, warmup_rounds=1)
    np.testing.assert_allclose(smoothed, oracle.smooth_separable(field, taps), atol=1e-5)


def test_warp(benchmark, moving, field):
    actual = benchmark(warp_images, moving[None, None], field[None])
    np.testing.assert_allclose(actual[0, 0], oracle.resample_volume(moving, IDENTITY, moving.shape, field), atol=1e-4)


def test_resample(benchmark, moving, field):
    actual = benchmark(resample_volumes, moving, IDENTITY, moving.shape, field)
    np.testing.assert_allclose(actual, oracle.resample_volume(moving, IDENTITY, moving.shape, field), atol=1e-4)


def test_resample_labels(benchmark, moving, field):
    labels = np.digitize(moving, [-0.2, 0, 0.2]).astype(np.uint8)
    actual = benchmark(resample_labels, labels, IDENTITY, labels.shape, field)
    fractions = oracle.interpolate_indicators(labels, IDENTITY, labels.shape, field)
    np.testing.assert_allclose(np.take_along_axis(fractions, actual[None], 0)[0], fractions.max(axis=0), atol=1e-4)


def test_upsampling(benchmark, moving):
    shape, matrix = np.multiply(moving.shape, 2), np.diag([0.5, 0.5, 0.5, 1])
    matrix[:3, 3] = -0.25  # aligns the outer edges of the two grids
    np.testing.assert_allclose(
        benchmark(resize_volumes, moving, shape), oracle.resample_volume(moving, matrix, shape), atol=1e-4
    )


def test_nmi_gradient(benchmark, moving, level: Level):
    (gradient,) = benchmark(compute_nmi_gradient, level, 0, moving[None])
    step = 0.02 * gradient / gradient.std()
    scores = [normalized_mutual_information(level.fixed[0], moving + sign * step, bins=32) for sign in (-1, 0, 1)]
    assert scores[0] < scores[1] < scores[2]


def test_nmi(benchmark, moving, level: Level):
    clipped = (image.clip(*np.percentile(image, [1, 99])) for image in (moving, level.fixed[0]))
    expected = normalized_mutual_information(*clipped, bins=32)
    assert benchmark(compute_nmi, moving, level.fixed[0]) == pytest.approx(expected, abs=0.005)


def test_match_histogram(benchmark, moving, level: Level):
    actual, deciles = benchmark(match_histogram, np.exp(3 * moving), level.fixed[0]), np.arange(10, 100, 10)
    np.testing.assert_allclose(np.percentile(actual, deciles), np.percentile(level.fixed[0], deciles), atol=0.02)


@pytest.mark.parametrize("method", ["dense", "ffd"])
def test_multiresolution_registration(benchmark, moving, level: Level, method):
    deformer = PyramidRegistration(
        build_pyramid(level.fixed, level.weight, level.slicewise), RegistrationSettings(method)
    )
    images = moving[None, None]
    (field,) = benchmark(lambda: deformer.register_fine(images, deformer.register_coarse(images)))
    np.testing.assert_allclose(np.median(field, axis=(1, 2, 3)), [0] * (len(field) - 1) + [SHIFT], atol=0.3)
