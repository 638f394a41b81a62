"""Multi-level B-spline registration by SimpleITK's `ImageRegistrationMethod`, after the initial transform."""

from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk

from fusion_engine.imaging.intensity import match_histogram
from fusion_engine.registration.atlases import AlignedAtlas, Displacement
from fusion_engine.registration.deformation.pyramid import Level
from fusion_engine.registration.deformation.slice_candidates import compute_slice_shifts
from fusion_engine.registration.region import make_registration_grid
from fusion_engine.registration.settings import RegistrationSettings
from fusion_engine.registration.target import TargetCrop
from fusion_engine.registration.transforms import Deformation
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.pool import check_cancelled, map_parallel

# Tuned on pairs of atlases of hearts and hippocampi.
_SHRINK_FACTORS, _SMOOTHING_SIGMAS, _MESH_FACTORS = (4, 2, 1), (2.0, 1.0, 0.0), (1, 2, 4)  # per level
_CONTROL_SPACING = 8  # voxels, at the finest level
_MAX_MESH_CELLS = 3  # per axis, at the coarsest level: the cost of an iteration rises with the control points
_BIN_COUNT = 32
# Each optimizer scored higher than the other in its dimension. Estimating parameter scales costs 8 times the time.
_SLICE_OPTIMIZER = {
    "learningRate": 3.0,
    "minStep": 0.01,
    "numberOfIterations": 15,
    "relaxationFactor": 0.7,
    "gradientMagnitudeTolerance": 1e-12,
}
_VOLUME_OPTIMIZER = {"solutionAccuracy": 1e-9, "numberOfIterations": 10, "lineSearchMaximumEvaluations": 8}
_SAMPLE_COUNT, _SAMPLING_SEED = 3000, 1  # per level; ITK would take a seed of 0 from the clock
_MIN_SIDE = 4  # voxels: ITK's Gaussian filter rejects a shorter axis
_MIN_VALID_VOXELS = 256  # with fewer, the coarsest level has too few samples for a joint histogram


class SimpleItkDeformation:
    """Registers each atlas independently, on the first modality. The interface is that of `GroupwiseDeformation`."""

    batch_size = 1

    def __init__(self, target: TargetCrop, atlases: Sequence[AlignedAtlas], settings: RegistrationSettings) -> None:
        self._grid = make_registration_grid(target, atlases, settings)
        self._level, self._atlases = Level(*target.make_fixed_image(self._grid.shape), target.slicewise), atlases

    def compute_deformations(self, start: int, stop: int) -> list[Deformation]:
        """Register the atlases from `start` to `stop`."""
        return map_parallel(self._register_atlas, self._atlases[start:stop])

    def _register_atlas(self, aligned: AlignedAtlas) -> Deformation:
        level, valid_mask = self._level, self._level.weight > 0.5
        shifts = compute_slice_shifts(self._grid, level, aligned)[0] if level.slicewise else None
        moving = aligned.resample_images(self._grid, Displacement(slice_shifts=shifts))[0]
        arrays = level.fixed[0], match_histogram(moving, level.fixed[0], valid_mask), valid_mask
        if level.slicewise:
            return Deformation(self._grid, np.stack(list(map(compute_spline_field, *arrays)), axis=1), shifts)
        return Deformation(self._grid, compute_spline_field(*arrays))


def compute_spline_field(fixed: np.ndarray, moving: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Return the (component, ...) displacement in voxels that warps `moving` onto `fixed`, in 2D or 3D.

    It is 0 if the images are constant or too small to register.
    """
    check_cancelled()
    is_constant = min(np.ptp(fixed[valid_mask]) if valid_mask.any() else 0, np.ptp(moving)) == 0
    if is_constant or min(fixed.shape) < _MIN_SIDE or np.count_nonzero(valid_mask) < _MIN_VALID_VOXELS:
        return np.zeros((fixed.ndim, *fixed.shape), np.float32)
    fixed_image, moving_image = sitk.GetImageFromArray(fixed), sitk.GetImageFromArray(moving)
    cell_counts = np.rint(np.divide(fixed_image.GetSize(), _CONTROL_SPACING * _MESH_FACTORS[-1]))
    spline = sitk.BSplineTransformInitializer(fixed_image, cell_counts.clip(1, _MAX_MESH_CELLS).astype(int).tolist())
    method = sitk.ImageRegistrationMethod()
    method.SetNumberOfThreads(1)  # the order of ITK's sums depends on its work units
    method.SetNumberOfWorkUnits(1)
    method.SetMetricAsMattesMutualInformation(_BIN_COUNT)
    method.SetMetricSamplingStrategy(method.RANDOM)
    fractions = [min(_SAMPLE_COUNT * factor**fixed.ndim / fixed.size, 1.0) for factor in _SHRINK_FACTORS]
    method.SetMetricSamplingPercentagePerLevel(fractions, _SAMPLING_SEED)
    if not valid_mask.all():
        method.SetMetricFixedMask(sitk.GetImageFromArray(valid_mask.view(np.uint8)))
    method.SetInterpolator(sitk.sitkLinear)
    if fixed.ndim == 2:
        method.SetOptimizerAsRegularStepGradientDescent(**_SLICE_OPTIMIZER)
    else:
        method.SetOptimizerAsLBFGS2(**_VOLUME_OPTIMIZER)
    method.SetShrinkFactorsPerLevel(_SHRINK_FACTORS)
    method.SetSmoothingSigmasPerLevel(_SMOOTHING_SIGMAS)
    method.SetInitialTransformAsBSpline(spline, True, _MESH_FACTORS)
    try:
        transform = method.Execute(fixed_image, moving_image)
    except RuntimeError as error:
        raise InputError(f"SimpleITK's registration failed: {str(error).splitlines()[-1]}") from error
    converter = sitk.TransformToDisplacementFieldFilter()
    converter.SetNumberOfThreads(1)
    converter.SetReferenceImage(fixed_image)
    vectors = sitk.GetArrayFromImage(converter.Execute(transform))
    return np.ascontiguousarray(np.moveaxis(vectors, -1, 0)[::-1], np.float32)
