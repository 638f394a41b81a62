"""Inference with an ensemble of networks over an entire frame, one slice or slab at a time."""

from collections.abc import Sequence

import numpy as np

from fusion_engine.imaging.resampling import resample_volumes
from fusion_engine.network.loss import compute_softmax
from fusion_engine.network.patches import NetworkExample, Patch, make_network_input
from fusion_engine.network.unet import UNet
from fusion_engine.runtime.pool import map_parallel

_MAX_SLAB_DEPTH = 96  # patch voxels: bounds the memory for a volume
_HALO = 8  # voxels of context on each side of a slab, whose predictions are discarded


def predict_probabilities(networks: Sequence[UNet], example: NetworkExample) -> np.ndarray:
    """Return the (label, z, y, x) probabilities on the grid of `example`, averaged over `networks`."""
    last_index, stride = np.array(example.prior.shape[1:]) - 1, example.axes
    if example.slicewise:  # predict slices one voxel apart, whatever the distance to the neighbors in their input
        stride = stride / [np.linalg.norm(stride[:, 0]), 1, 1]
    depth, *sides = np.rint(np.abs(np.linalg.inv(stride)) @ last_index + 1).astype(int).tolist()
    slab_count, halo = (depth, 0) if example.slicewise else (-(-depth // _MAX_SLAB_DEPTH), _HALO)
    shape = networks[0].layout.pad_shape((-(-depth // slab_count) + 2 * halo, *sides))
    slab_depth = shape[0] - 2 * halo

    def predict_slab(index: int) -> np.ndarray:
        patch = Patch(example.axes, last_index / 2 + stride[:, 0] * slab_depth * (index - (slab_count - 1) / 2), shape)
        images, priors = patch.extract_images(example), patch.extract_priors(example)
        # Average the predictions without and with the prior, since their errors differ.
        inputs = np.stack([make_network_input(images, priors * weight) for weight in (0, 1)])
        probabilities = map_parallel(lambda network: compute_softmax(network.compute_logits(inputs)), networks)
        return np.mean(probabilities, axis=(0, 1))[:, halo : halo + slab_depth]

    stack = np.concatenate(map_parallel(predict_slab, range(slab_count)), axis=1)
    to_stack = np.linalg.inv(Patch(stride, last_index / 2, stack.shape[1:]).matrix)
    return resample_volumes(stack, to_stack, example.prior.shape[1:])
