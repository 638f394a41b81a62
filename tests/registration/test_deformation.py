import numpy as np
import pytest

from fusion_engine.imaging.intensity import apply_lookup_table, standardize_in_place
from fusion_engine.imaging.resampling import resize_volumes
from fusion_engine.imaging.similarity import compute_nmi
from fusion_engine.imaging.smoothing import smooth_gaussian
from fusion_engine.kernels._simd import LANES
from fusion_engine.kernels.registration.dense import VARIANCE_FLOOR
from fusion_engine.kernels.registration.fields import compute_forces
from fusion_engine.kernels.registration.mutual_information import accumulate_histograms
from fusion_engine.registration.deformation import ffd
from fusion_engine.registration.deformation.dense import DenseOptimizer
from fusion_engine.registration.deformation.multiresolution import PyramidRegistration
from fusion_engine.registration.deformation.mutual_information import compute_nmi_gradient
from fusion_engine.registration.deformation.pyramid import Level, build_pyramid, warp_images
from fusion_engine.registration.deformation.schedule import DenseStage, select_stages
from fusion_engine.registration.settings import RegistrationSettings
from tests.oracles import registration as oracle
from tests.oracles import resampling

pytestmark = pytest.mark.kernel

SHAPES = [(1, 1, 1), (1, 2, 3), (1, 9, 17), (3, 5, 32), (2, 3, 1), (5, 6, 35)]
CASES = [(shape, True) for shape in SHAPES] + [(shape, False) for shape in SHAPES[3:]]
# Depth 14 wraps every ring buffer of planes, and LANES + 1 items make one full batch and one partial batch.
DENSE_CASES = [(*case, 2) for case in [*CASES, ((14, 3, 9), False)]] + [
    (shape, True, LANES + 1) for shape in SHAPES[:5]
]


def make_random_inputs(shape, slicewise, modality_count=1, embedding_size=0, item_count=2):
    """Return a level, and the images and fields of `item_count` items."""
    rng = np.random.default_rng(0)
    fixed = rng.uniform(-0.7, 0.7, (modality_count, *shape)).astype("f4")
    level = Level(fixed, rng.uniform(0.2, 1, shape).astype("f4"), slicewise)
    images = rng.uniform(-0.7, 0.7, (item_count, modality_count + embedding_size, *shape)).astype("f4")
    return level, images, smooth_gaussian(rng.normal(0, 3, (item_count, level.dimensions, *shape)), (0, 1, 1))


@pytest.mark.parametrize(("shape", "slicewise", "item_count"), DENSE_CASES)
@pytest.mark.parametrize(("modality_count", "embedding_size", "gradient_radius"), [(1, 0, 0), (2, 3, 1)])
def test_dense_optimizer_matches_oracle(shape, slicewise, item_count, modality_count, embedding_size, gradient_radius):
    level, images, fields = make_random_inputs(shape, slicewise, modality_count, embedding_size, item_count)
    consensus = np.random.default_rng(1).random((embedding_size, *shape), np.float32)
    stage = DenseStage(
        2, 0.9, 0.4, 3, window_radius=2, gradient_radius=gradient_radius, force_sigma=1.5, field_sigma=0.6
    )
    expected = fields.astype(float)
    for image, field in zip(images, expected):
        for z in level.blocks:
            reference = level.fixed[:, z], level.weight[z], consensus[:, z]
            for step in stage.step_lengths:
                force = oracle.compute_force(*reference, image[:, z], field[:, z], stage, VARIANCE_FLOOR)
                field[:, z] = oracle.update_field(field[:, z], force, step, stage)
    DenseOptimizer(level, stage, is_batched=item_count > LANES).optimize_fields(images, fields, consensus)
    assert np.allclose(fields, expected, atol=5e-3)


def test_batched_slices_match_single_slices_around_ignored_voxels():
    """Running sums leave rounding error in windows without weight, and it must not become a force."""
    level, images, fields = make_random_inputs((1, 40, 50), True, item_count=LANES)
    level.weight[:, 8:32, 10:40] = 0
    stage = DenseStage(2, 0.9, 0.4, 0, window_radius=4, gradient_radius=4, force_sigma=2.0, field_sigma=0.7)
    expected, consensus = fields.copy(), np.empty((0, *level.shape), "f4")
    DenseOptimizer(level, stage).optimize_fields(images, expected, consensus)
    DenseOptimizer(level, stage, is_batched=True).optimize_fields(images, fields, consensus)
    assert np.allclose(fields, expected, atol=1e-3)


def test_large_volume_stages_recover_smooth_displacement():
    shape, rng = (112, 112, 114), np.random.default_rng(0)
    moving = standardize_in_place(smooth_gaussian(rng.random((1, *shape), np.float32), (2, 2, 2)))[None]
    expected = np.zeros((1, 3, *shape), np.float32)
    expected[0, 2] = 3 * np.sin(np.arange(shape[0]) / 12)[:, None, None]
    levels = build_pyramid(warp_images(moving, expected)[0], np.ones(shape, np.float32), slicewise=False)
    assert select_stages(RegistrationSettings(), levels, for_fusion=True)[-1].step_count == 5
    registration = PyramidRegistration(levels)
    fields = registration.register_fine(moving, registration.register_coarse(resize_volumes(moving, levels[-2].shape)))
    assert np.abs(fields - expected)[..., 8:-8, 8:-8, 8:-8].mean() < 0.25


def test_oracle_derivative_matches_finite_difference():
    level, ((moving,), _), _ = make_random_inputs((1, 15, 15), slicewise=True)
    (fixed,), weight, voxel = level.fixed, np.ones_like(level.weight), (0, 7, 7)

    def compute_score(delta):
        image = moving.astype(float)
        image[voxel] += delta
        return oracle.compute_coefficients(fixed, weight, image, 2, VARIANCE_FLOOR)[1].sum() / 2

    actual = oracle.compute_correlation_derivative(fixed, weight, moving, 2, 2, VARIANCE_FLOOR)[voxel]
    assert actual == pytest.approx((compute_score(1e-4) - compute_score(-1e-4)) / 2e-4, rel=1e-3)


@pytest.mark.parametrize(("shape", "slicewise"), CASES)
def test_warp_and_forces_match_oracle(shape, slicewise):
    level, images, fields = make_random_inputs(shape, slicewise, embedding_size=1)
    warped, forces = warp_images(images, fields), np.empty_like(fields)
    compute_forces(images, warped, forces)
    for image, field, actual, force in zip(images, fields, warped, forces):
        expected = [resampling.resample_volume(channel, np.eye(4), shape, field) for channel in image]
        assert np.allclose(actual, expected, atol=1e-4)
        expected_force = sum(
            derivative * oracle.compute_gradient(channel) for derivative, channel in zip(image, actual)
        )
        assert np.allclose(force, expected_force[-level.dimensions :], atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_joint_histograms_match_oracle(shape):
    level, images, _ = make_random_inputs(shape, slicewise=True)
    fixed, weight, moving = (array.reshape(-1, shape[1] * shape[2]) for array in (level.fixed, level.weight, images))
    counts, indices = np.zeros((len(moving), 8, 8), np.float32), np.empty(moving.shape, np.int32)
    accumulate_histograms(fixed, weight, moving, 0.5, indices, counts)
    for row, actual in enumerate(counts):
        z = row % len(fixed)
        assert np.allclose(actual, oracle.compute_joint_histogram(fixed[z], weight[z], moving[row], 0.5, 8), atol=1e-4)
    assert np.array_equal(apply_lookup_table(counts, indices), counts.ravel()[indices])


def test_nmi_gradient_step_increases_nmi_with_inverted_contrast():
    rng = np.random.default_rng(2)
    fixed = rng.uniform(-0.4, 0.4, (1, 90, 90)).astype(np.float32)
    noise = rng.normal(0, 0.06, fixed.shape).astype(np.float32)
    moving = (noise - fixed)[None]
    (derivative,) = compute_nmi_gradient(Level(fixed[None], np.ones_like(fixed), True), 0, moving)
    assert np.corrcoef(derivative.ravel(), noise.ravel())[0, 1] < -0.8
    assert compute_nmi(fixed, moving[0] + 0.02 * derivative / derivative.std()) > compute_nmi(fixed, moving[0])


@pytest.mark.parametrize("shape", [(1, 48, 72), (36, 48, 60)])
def test_spline_basis_fit_and_bending_energy_match_oracle(shape):
    axes = [ffd.build_spline_axis(size, 12) for size in shape if size > 1]
    bases = [oracle.make_spline_basis(size, size // 12) if size > 1 else np.eye(1) for size in shape]
    controls = np.random.default_rng(3).normal(size=(1, 1, *(len(basis.T) for basis in bases)))
    field = ffd.multiply_axes([axis.basis for axis in axes], controls)
    expected = np.einsum("zk,yj,xi,kji->zyx", *bases, controls[0, 0], optimize=True)
    assert np.allclose(field[0, 0], expected, atol=1e-5)
    fitted = ffd.multiply_axes([axis.pseudoinverse for axis in axes], field)
    assert np.allclose(ffd.multiply_axes([axis.basis for axis in axes], fitted), field, atol=1e-2)

    derivatives = np.gradient(expected.squeeze(), edge_order=2)
    energy = sum(np.square(np.gradient(derivative, edge_order=2)).sum() for derivative in derivatives)
    assert np.vdot(controls, ffd.compute_bending_gradient(axes, controls)) == pytest.approx(energy, rel=0.06)
