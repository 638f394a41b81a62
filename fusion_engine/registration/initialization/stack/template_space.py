"""Define the template space by rotating and flipping stack atlases to a common orientation.

Each atlas is sampled on rings around its centre, where a rotation is a circular shift and a reflection a reversal.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from fusion_engine.registration.affines import make_rotation
from fusion_engine.registration.initialization.features import pack_points
from fusion_engine.registration.initialization.pose_optimizer import index_subjects
from fusion_engine.registration.initialization.stack.atlas import StackAtlas

_DEPTHS, _RADII, _ANGLE_COUNT = np.linspace(-0.7, 0.7, 4), np.linspace(0.2, 3.0, 10), 72  # the rings, in 5° steps
_FLIPS = ((1, 1), (-1, 1), (1, -1), (-1, -1))  # the `mirror` and `order` of `make_rotation`
_IMAGE_CHANNELS, _MAX_LABEL_CHANNELS = 4, 5  # further labels reuse the channels, which bounds the cost
_LABEL_WEIGHT = 4.0  # relative to the image features: labels show the orientation more reliably
_REFLECTION_WEIGHT = 0.9  # favours the header's handedness
_SYMMETRY_THRESHOLD = 0.92  # anatomy is asymmetric if reflection lowers the atlases' correlation below this ratio
# The ratio is noisier for few subjects: two or three prostates reach 0.89, and hearts typically have 0.7.
_FEW_SUBJECTS, _FEW_SUBJECTS_THRESHOLD = 3, 0.87
_ROUNDS = 3  # passes over the atlases: in the first, each is matched only to those before it


def align_atlases(atlases: Sequence[StackAtlas]) -> tuple[np.ndarray, bool]:
    """Return each atlas's pose, and whether the images distinguish the anatomy from its mirror image."""
    labels = np.array([atlas.sample_labels(_make_ring_points()) for atlas in atlases])
    rings = np.array([_compute_ring_spectra(*pair) for pair in zip(atlases, _encode_labels(labels))])
    is_2d = all(atlas.is_2d for atlas in atlases)
    handedness = np.sign(np.linalg.det([atlas.pose for atlas in atlases]))
    is_proper = np.outer(handedness * handedness[0], np.prod(_FLIPS, axis=1)) > 0
    allowed = np.array([order > 0 or not is_2d for _, order in _FLIPS])

    groups = index_subjects([atlas.subject for atlas in atlases])
    is_other = groups[:, None] != groups if groups.any() else ~np.eye(len(groups), dtype=bool)
    flips, angles, aligned = _align_rings(rings, is_other, allowed * np.where(is_proper, 1, _REFLECTION_WEIGHT))
    threshold = _SYMMETRY_THRESHOLD if len(np.unique(groups)) > _FEW_SUBJECTS else _FEW_SUBJECTS_THRESHOLD
    is_asymmetric = groups.any() and _measure_symmetry(aligned, is_other, allowed) < threshold
    if not is_asymmetric:
        flips, angles, _ = _align_rings(rings, is_other, allowed * is_proper)
    poses = [atlas.pose @ make_rotation(angle, *_FLIPS[flip]) for atlas, angle, flip in zip(atlases, angles, flips)]
    return np.array(poses), bool(is_asymmetric)


def _align_rings(rings: np.ndarray, is_other: np.ndarray, flip_weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the flip index and angle that align each atlas with the other subjects' atlases, and the aligned rings.

    `is_other` is (atlas, atlas) and `flip_weights` is (atlas, flip). Atlases are updated one at a time, since
    simultaneous updates could oscillate.
    """
    flips, angles = np.zeros(len(rings), int), np.zeros(len(rings))
    aligned = np.zeros_like(rings)
    aligned[0] = rings[0]
    total = rings[0].copy()
    rounds = _ROUNDS if len(rings) > 1 else 1
    for iteration, index in enumerate(np.tile(np.arange(len(rings)), rounds)[1:], 1):
        reference = total - aligned[~is_other[index]].sum(axis=0) if iteration >= len(rings) else total
        scores = _correlate_rings(rings[index], reference) * flip_weights[index, :, None]
        scores[flip_weights[index] == 0] = -np.inf
        flips[index], angle_index = divmod(scores.argmax(), _ANGLE_COUNT)
        angles[index] = angle_index * 2 * np.pi / _ANGLE_COUNT
        shift = np.exp(1j * angles[index] * np.arange(rings.shape[-1])).astype(np.complex64)
        total -= aligned[index]
        aligned[index] = _flip_rings(rings[index] * shift, *_FLIPS[flips[index]])
        total += aligned[index]
    return flips, angles, aligned


def _measure_symmetry(aligned: np.ndarray, is_other: np.ndarray, allowed: np.ndarray) -> float:
    """Return the ratio of the atlases' correlation with the other subjects, with reflection to without.

    Labels are excluded, since they may distinguish left from right where the images cannot.
    """
    images = aligned[..., :_IMAGE_CHANNELS, :]
    scores = _correlate_rings(images, np.tensordot(is_other, images, 1)).max(axis=2)
    is_reflection = allowed & (np.prod(_FLIPS, axis=1) < 0)
    return float(scores[:, is_reflection].max(axis=1).sum() / (scores[:, 0].sum() + 1e-12))


def _correlate_rings(rings: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the (..., flip, angle) circular cross-correlation of two sets of ring spectra."""
    products = [(rings * _flip_rings(reference, *flip).conj()).sum(axis=(-4, -3, -2)) for flip in _FLIPS]
    return np.fft.irfft(np.stack(products, axis=-2))


def _flip_rings(rings: np.ndarray, mirror: int, order: int) -> np.ndarray:
    if mirror < 0:
        rings = rings.conj()
        rings[..., _IMAGE_CHANNELS - 1, :] *= -1  # the sine of the edge direction
    return rings[..., ::order, :, :, :]


@cache
def _make_ring_points() -> np.ndarray:
    angles = np.arange(_ANGLE_COUNT) * 2 * np.pi / _ANGLE_COUNT
    depth, radius, angle = np.reshape(np.meshgrid(_DEPTHS, _RADII, angles, indexing="ij"), (3, -1))
    return np.column_stack([depth, radius * np.cos(angle), radius * np.sin(angle)])


def _encode_labels(labels: np.ndarray) -> np.ndarray:
    """Return one-hot (atlas, channel, point) labels. Channels go by label size, so label values have no effect."""
    sizes = np.bincount(labels.ravel())[1:]
    ranks = np.argsort(np.argsort(-sizes, kind="stable"))
    channels = np.append(-1, ranks % _MAX_LABEL_CHANNELS)[labels]
    return channels[:, None] == np.arange(min(len(sizes), _MAX_LABEL_CHANNELS))[:, None]


def _compute_ring_spectra(atlas: StackAtlas, labels: np.ndarray) -> np.ndarray:
    """Return (depth, radius, channel, harmonic) spectra, with edge directions relative to the radial direction."""
    points = _make_ring_points()
    position = points[:, 1] + 1j * points[:, 2]
    values = atlas.features.sample_points(atlas.pose[None], pack_points(points))[0][0, : len(points)]
    edges = (values[:, 2] + 1j * values[:, 3]) * position.conj() / position
    channels = np.vstack([*values.T[:2], edges.real, edges.imag, _LABEL_WEIGHT * labels])
    rings = (channels * np.sqrt(np.abs(position))).reshape(-1, len(_DEPTHS), len(_RADII), _ANGLE_COUNT)
    return np.fft.rfft(np.moveaxis(rings, 0, 2).astype(np.float32))
