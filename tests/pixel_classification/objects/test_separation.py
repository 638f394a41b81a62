import numpy as np
import pytest
from scipy import ndimage

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.prediction.slab import Slab
from fusion_engine.imaging.overlap import compute_confusion, compute_jaccard
from fusion_engine.pixel_classification.objects import basins, spool
from fusion_engine.pixel_classification.objects.distances import compute_distances, iter_slice_counts
from fusion_engine.pixel_classification.objects.model import BOUNDARY, INTERIOR, ObjectModel
from fusion_engine.pixel_classification.objects.separation import adapt_to_image, open_separator, separate_slab
from fusion_engine.pixel_classification.objects.training import describe_objects, encode_objects
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.pool import use_thread_budget
from tests.oracles import objects as oracle

BINARY = np.arange(2)
KEEP_ALL = ObjectModel(min_areas={1: 0, 2: 0})


def make_blobs(shape, seed, sigma=2.0):
    return (ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma) > 0).view(np.uint8)


def compute_volume_distances(keys, spacing):
    counts = iter_slice_counts(keys.__getitem__, len(keys))
    return np.stack([compute_distances(plane, item, plane > 0, spacing) for plane, item in zip(keys, counts)])


def compute_worst_iou(truth, predicted):
    """Return the IoU of the true object with the worst best match, after checking the object count."""
    assert len(np.unique(predicted)) == len(np.unique(truth))
    first, second, counts = compute_confusion(truth, predicted)
    ious = compute_jaccard(counts, np.bincount(first, counts)[first], np.bincount(second, counts)[second])
    return min(ious[first == value].max() for value in np.unique(truth))


def encode_ids(ids, mask=None):
    values, indices = np.unique(ids, return_inverse=True)
    example = Example(np.zeros((1, *ids.shape)), indices.astype(np.uint8), mask)
    (encoded,), learned_values, model = encode_objects([example], values)
    return encoded.labels, learned_values, model


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("shape", "spacing"), [((1, 29, 37), (1, 1, 1)), ((6, 17, 19), (2.5, 1.5, 1)), ((3, 1, 5), (1, 1, 1))]
)
def test_distances_match_oracle(shape, spacing):
    keys = make_blobs(shape, 0) + make_blobs(shape, 1, 4)
    expected = oracle.compute_distances(keys, spacing) * (keys > 0)
    np.testing.assert_allclose(compute_volume_distances(keys, spacing), expected, rtol=1e-5)


@pytest.mark.kernel
@pytest.mark.parametrize(("shape", "ratio"), [((1, 70, 61), 0.5), ((1, 70, 61), 0.9), ((12, 22, 25), 0.7)])
def test_object_count_matches_voxel_flooding(shape, ratio):
    mask = make_blobs(shape, 2)
    ids = separate_slab(ObjectModel(0, ratio, {1: 0}), BINARY, Slab(mask, None))
    assert ids.max() == oracle.count_distinct_peaks(compute_volume_distances(mask, (1, 1, 1)), ratio, 1) > 2
    assert np.array_equal(ids > 0, mask)
    first_voxels = np.unique(ids, return_index=True)[1][1:]
    assert np.all(np.diff(first_voxels // mask[0].size) >= 0)


@pytest.mark.parametrize("offset", [(0, 0, 17), (17, 0, 0), (12, 12, 0), (10, 10, 10)])
def test_touching_balls_are_separated_in_any_direction(offset):
    truth = oracle.draw_balls((42, 38, 42), [(12, 12, 12), np.add(12, offset)], 10)
    assert compute_worst_iou(truth, separate_slab(KEEP_ALL, BINARY, Slab((truth > 0).view(np.uint8), None))) > 0.88


def test_ids_do_not_depend_on_slabs_batches_threads_or_disk(monkeypatch, tmp_path):
    mask = make_blobs((9, 300, 40), 3)
    with use_thread_budget(1):
        expected = separate_slab(KEEP_ALL, BINARY, Slab(mask, None))
    monkeypatch.setattr(basins, "_BATCH_PIXELS", 2 * mask[0].size)
    monkeypatch.setattr(basins, "_PIXELS_PER_PAIR", 10**6)
    monkeypatch.setattr(spool, "_MAX_MEMORY_BYTES", 30_000)
    with use_thread_budget(3), open_separator(KEEP_ALL, BINARY, mask.shape, scratch=tmp_path) as separator:
        for part in np.split(np.concatenate([mask, mask]), [1, 5, 11]):
            separator.append_slab(Slab(part, None))
        assert list(map(len, separator.separate_objects())) == [expected.max()] * 2
        actual = np.stack([separator.read_ids(index) for index in range(18)])
    assert np.array_equal(actual, np.concatenate([expected, expected + expected.max() * mask]))


def test_classes_are_never_joined_and_masked_pixels_are_no_object():
    indices = np.zeros((1, 20, 30), np.uint8)
    indices[..., 10:] = 1
    mask = np.broadcast_to(np.arange(30) < 25, indices.shape)
    with open_separator(ObjectModel(), np.array([3, 7]), indices.shape) as separator:
        separator.append_slab(Slab(indices, None, mask))
        (labels,) = separator.separate_objects()
        assert np.array_equal(np.insert(labels, 0, 0)[separator.read_ids(0)], ((3 + 4 * indices) * mask)[0])
    assert len(labels) == 2


def test_small_region_joins_neighbour_or_is_removed():
    mask = np.zeros((1, 40, 60), np.uint8)
    mask[0, 5:30, 5:30] = mask[0, 15, 30:33] = mask[0, 13:19, 33:39] = mask[0, 30:36, 50:56] = 1
    assert separate_slab(KEEP_ALL, BINARY, Slab(mask, None)).max() == 3
    for model in ObjectModel(min_areas={1: 50}), ObjectModel():
        assert np.array_equal(separate_slab(model, BINARY, Slab(mask, None)), mask * (np.arange(60) < 45))


def test_object_at_the_edge_needs_half_the_minimum_area():
    mask = np.zeros((1, 20, 30), np.uint8)
    mask[0, :6, 3:9] = mask[0, 10:16, 15:21] = 1
    ids = separate_slab(ObjectModel(min_areas={1: 50}), BINARY, Slab(mask, None))
    assert np.array_equal(ids, mask * (np.arange(30) < 10))


def test_empty_prediction_has_no_objects():
    assert not separate_slab(ObjectModel(), BINARY, Slab(np.zeros((3, 8, 8), np.uint8), None)).any()


@pytest.mark.parametrize(("depth", "slice_step"), [(1, 1), (36, 1), (12, 4)])
@pytest.mark.parametrize("radius", [11, 100])
def test_targets_separate_into_the_training_objects(depth, slice_step, radius):
    rng, shape = np.random.default_rng(0), (depth, 54, 72)
    lattice = np.indices((max(1, depth * slice_step // 18), 3, 4)).reshape(3, -1).T * 18 + 9
    centers = (lattice + rng.uniform(-3, 3, lattice.shape)) * [(depth > 1) / slice_step, 1, 1]
    truth = oracle.draw_balls(shape, centers, radius, slice_step)  # confluent at the larger radius
    labels, values, model = encode_ids(truth)
    assert values.tolist() == [0, INTERIOR, BOUNDARY][radius > 11 :]
    assert model.slice_step == (None if depth == 1 else pytest.approx(slice_step, rel=0.3))
    ids = separate_slab(model, values, Slab(labels, None), (model.slice_step or 1, 1, 1))
    assert compute_worst_iou(truth, ids) > 0.7
    assert ObjectModel.from_dict(model.to_dict()) == model


def test_stack_numbered_per_slice_gets_the_targets_of_its_slices():
    plane = oracle.draw_balls((1, 40, 60), [(0, 18, 18), (0, 20, 38)], 12)
    labels, _, model = encode_ids(np.concatenate([plane, (3 - plane) % 3, plane]))
    assert np.array_equal(labels, np.tile(encode_ids(plane)[0], (3, 1, 1)))
    assert model.slice_step is None


def test_edge_of_mask_is_no_boundary():
    ids = oracle.draw_balls((1, 40, 60), [(0, 18, 18), (0, 20, 45)], 12)
    mask = np.broadcast_to(np.arange(60) < 46, ids.shape)
    assert encode_ids(ids * mask, mask)[0][0, 20, 45] == INTERIOR


def test_scribbles_and_empty_labels_are_rejected():
    ids = np.zeros((1, 60, 60), np.uint8)
    with pytest.raises(InputError, match="have no objects"):
        encode_ids(ids)
    ids[0, 10:12, 5:20], ids[0, 40:42, 30:50] = 1, 2
    mask = ids > 0
    mask[0, 25] = True
    with pytest.raises(InputError, match="do not outline objects"):
        encode_ids(ids, mask)


def test_minimum_areas_come_from_training_regions_without_specks():
    labels = np.zeros((1, 90, 90), np.uint8)
    labels[0, :20, :20] = labels[0, 30:60, :30] = labels[0, 80, 80] = 1
    labels[0, 70:74, :4] = 2
    model = describe_objects([Example(np.zeros((1, 1, 90, 90)), labels)], np.array([0, 5, 9]))
    assert model.min_areas == {5: 200, 9: 8}


def test_model_follows_the_pixel_size_of_the_image():
    model = ObjectModel(6, min_areas={1: 400}, slice_step=4)
    adapted, spacing = adapt_to_image(model, "a", (10, 100, 100), (8e-3, 2e-3, 2e-3), (4e-3, 1e-3, 1e-3))
    assert (adapted.boundary_width, adapted.min_areas, spacing) == (3, {1: 100}, (4, 1, 1))
    assert adapt_to_image(ObjectModel(), "a", (10, 100, 100), (3.0, 2.0, 1.0), (None,) * 3)[1] == (3, 2, 1)
