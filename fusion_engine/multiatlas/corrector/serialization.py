"""Convert a corrector to and from the metadata and arrays of a library file. The string keys are the file format."""

from typing import Any

import numpy as np

from fusion_engine.boosting.model.serialization import pack_model, unpack_model
from fusion_engine.io.archive import require_valid, validate_array
from fusion_engine.multiatlas.corrector.canonical_pose import CanonicalPose
from fusion_engine.multiatlas.corrector.model import Corrector
from fusion_engine.multiatlas.corrector.reranker import Reranker
from fusion_engine.network.patches import count_input_channels
from fusion_engine.network.unet import UNet, UNetLayout


def pack_corrector(corrector: Corrector, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Add the corrector's arrays to `arrays`, and return its metadata."""
    arrays["axes"] = corrector.pose.axes
    for index, network in enumerate(corrector.networks):
        for layer, (weights, bias) in enumerate(zip(network.weights, network.biases)):
            arrays |= {f"net{index}/weights{layer}": weights, f"net{index}/bias{layer}": bias}
    booster, booster_arrays = pack_model(corrector.booster, "booster/") if corrector.booster else (None, {})
    arrays |= booster_arrays
    if reranker := corrector.reranker:
        arrays |= {f"reranker/parameters{layer}": array for layer, array in enumerate(reranker.parameters)}
    return {
        "atlas_count": len(corrector.pose.axes),
        "spacing": corrector.spacing,
        "net_share": corrector.network_weight,
        "single_piece_labels": corrector.single_component_labels,
        "sliced": corrector.pose.is_slicewise,
        "nets": len(corrector.networks),
        "booster": booster,
        "has_reranker": reranker is not None,
        "opposite_indices": corrector.opposite_indices,
        "neighbor_weight": corrector.neighbor_weight,
        "atlas_folds": corrector.atlas_folds,
    }


def unpack_corrector(metadata: dict[str, Any], arrays: dict[str, np.ndarray]) -> Corrector:
    """Validate and rebuild the corrector from the `metadata` and `arrays` of an entire library file."""
    stored, label_count = metadata["corrector"], len(arrays["values"])
    layout = UNetLayout.get_default(is_slicewise := bool(stored["sliced"]))
    shapes = layout.compute_layer_shapes(
        count_input_channels(metadata["modalities"], label_count, is_slicewise), label_count
    )

    def get_array(key: str, shape: tuple[int, ...]) -> np.ndarray:
        return validate_array(arrays[key], key, shape).astype(np.float32, copy=False)  # the kernels trust `shape`

    def unpack_network(index: int) -> UNet:
        weights = [get_array(f"net{index}/weights{layer}", shape) for layer, shape in enumerate(shapes)]
        biases = [get_array(f"net{index}/bias{layer}", shape[3:]) for layer, shape in enumerate(shapes)]
        return UNet(layout, weights, biases, label_count)

    def unpack_reranker() -> Reranker:
        layers = enumerate(Reranker.list_shapes(metadata["modalities"]))
        return Reranker([get_array(f"reranker/parameters{layer}", shape) for layer, shape in layers])

    single_component_labels = tuple(map(int, stored["single_piece_labels"]))
    require_valid(all(0 < label < label_count for label in single_component_labels), "labels")
    z, y, x = map(float, stored["spacing"])
    require_valid(z > 0 and y > 0 and x > 0, "slice sizes")
    require_valid(0 <= stored["net_share"] <= 1 and 0 <= stored["neighbor_weight"] < 0.5, "networks")
    axes = validate_array(arrays["axes"], "poses", (stored["atlas_count"], 3, 3))
    require_valid(0 < len(axes) <= len(metadata["atlases"]), "poses")
    folds = tuple(map(int, stored["atlas_folds"]))
    require_valid(len(folds) in (0, len(axes)) and all(0 <= fold < stored["nets"] for fold in folds), "folds")
    opposite = tuple(map(int, stored["opposite_indices"]))
    require_valid(not opposite or sorted(opposite) == list(range(label_count)), "mirrored labels")
    return Corrector(
        CanonicalPose(axes, is_slicewise),
        (z, y, x),
        tuple(map(unpack_network, range(stored["nets"]))),
        float(stored["net_share"]),
        stored["booster"] and unpack_model(stored["booster"], arrays),
        single_component_labels,
        unpack_reranker() if stored["has_reranker"] else None,
        folds,
        opposite,
        float(stored["neighbor_weight"]),
    )
