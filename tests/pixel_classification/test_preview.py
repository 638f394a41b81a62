import numpy as np
import pytest

import fusion_engine as fe
from fusion_engine.boosting.maps.channels import Channels
from fusion_engine.pixel_classification.preview import Preview
from fusion_engine.runtime.errors import InputError, UsageError
from tests.boosting.synthetic import compute_min_jaccard, create_nuclei


def create_plane(seed=0, side=192):
    """Return a (channel, y, x) image, its strokes of values 1 and 5, and its label indices."""
    example = create_nuclei(seed, side)
    return example.channels[:, 0], (1 + 4 * example.labels[0]) * example.mask[0], example.labels[0]


def test_preview_equals_trained_model():
    image, strokes, _ = create_plane()
    preview = Preview()
    assert preview.fit_strokes({"plane": (image, strokes)}).tolist() == [1, 5]
    expected = fe.KernelBoost(unlabelled=0).fit(image[0], strokes).predict_proba(image[0])
    np.testing.assert_array_equal(np.moveaxis(preview.predict_plane(image), 0, -1), expected)


def test_box_equals_crop_of_whole_plane():
    image, strokes, _ = create_plane(side=448)
    preview, box = Preview(), np.s_[301:333, 5:40]
    preview.fit_strokes({0: (image, strokes)})
    np.testing.assert_array_equal(preview.predict_plane(image, box), preview.predict_plane(image)[:, *box])


def test_new_stroke_reuses_features_and_equals_fresh_fit(monkeypatch):
    image, strokes, _ = create_plane()
    preview, fresh = Preview(), Preview()
    preview.fit_strokes({0: (image, strokes)})
    strokes[186:189, 20:40] = 1
    fresh.fit_strokes({0: (image, strokes)})
    with monkeypatch.context() as patch:
        patch.delattr(Channels, "compute_volumes")
        patch.delattr(Channels, "from_examples")
        preview.fit_strokes({0: (image, strokes)})
    np.testing.assert_array_equal(preview.predict_plane(image), fresh.predict_plane(image))


@pytest.mark.parametrize(("normalise", "gain"), [(True, 0.3), (False, 1)])
def test_strokes_on_several_multichannel_planes_with_nonfinite_pixels(normalise, gain):
    (first, first_strokes, _), (second, second_strokes, _), (third, _, truth) = map(create_plane, range(3))
    first, second, third = (np.vstack([image, image**2]) for image in (first, gain * second, gain**2 * third))
    first[0, 100, 100] = third[1, 3, 3] = np.nan
    planes = {0: (first, first_strokes * (first_strokes == 1)), 1: (second, second_strokes), 2: (third, 0 * truth)}
    preview = Preview(normalise)
    preview.fit_strokes(planes)
    assert compute_min_jaccard(preview.predict_plane(third).argmax(axis=0), truth) > 0.8


def test_invalid_calls_raise_errors():
    image, strokes, _ = create_plane()
    preview = Preview()
    with pytest.raises(UsageError, match="fit_strokes"):
        preview.predict_plane(image)
    with pytest.raises(InputError, match="1 class"):
        preview.fit_strokes({0: (image, strokes == 1)})
    preview.fit_strokes({0: (image, strokes)})
    with pytest.raises(InputError, match="2 channel"):
        preview.predict_plane(np.vstack([image, image]))
