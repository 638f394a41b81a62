from dataclasses import replace

import numpy as np
import pytest

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.model.serialization import pack_model
from fusion_engine.boosting.prediction.passes import predict_example
from fusion_engine.boosting.settings import BoostSettings
from fusion_engine.boosting.training import strokes, trainer
from fusion_engine.boosting.training.defaults import needs_pseudo_labels, resolve_settings
from fusion_engine.boosting.training.examples import has_few_strokes
from fusion_engine.runtime.pool import use_thread_budget
from tests.boosting.synthetic import compute_min_jaccard, create_nuclei


def train_on_strokes(example, label_count=2, **settings):
    hidden = replace(example, labels=example.labels * example.mask)
    return trainer.train_model([hidden], np.arange(label_count), BoostSettings(**settings))


def predict_indices(model, example):
    return predict_example(model, Example(example.channels)).label_indices


def test_pseudo_labels_reduce_the_halo(monkeypatch):
    example = create_nuclei(0)
    model = train_on_strokes(example)
    assert compute_min_jaccard(predict_indices(model, example), example.labels) > 0.75
    assert compute_min_jaccard(predict_indices(model, create_nuclei(1)), create_nuclei(1).labels) > 0.75
    monkeypatch.setattr(strokes, "add_pseudo_labels", lambda parts, *_: parts)
    assert compute_min_jaccard(predict_indices(train_on_strokes(example), example), example.labels) < 0.7


def test_corrective_stroke_overrides_the_pseudo_labels():
    example = create_nuclei(0)
    debris = np.s_[..., 58:70, 120:140]
    example.channels[debris] = 200
    assert predict_indices(train_on_strokes(example), example)[debris].mean() > 0.9
    example.mask[0, 62:66, 123:137] = True
    assert predict_indices(train_on_strokes(example), example)[debris].mean() < 0.5


def test_model_does_not_depend_on_thread_count():
    arrays = []
    for threads in (1, 3):
        with use_thread_budget(threads):
            arrays.append(pack_model(train_on_strokes(create_nuclei(0)))[1])
    np.testing.assert_equal(*arrays)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, True),
        ({"method": "kb", "trees": 80}, True),
        ({"step": 2, "normalise": False}, True),
        ({"method": "knotted"}, False),
        ({"levels": 2}, False),
        ({"neighbours": (1,)}, False),
        ({"method": "ikb", "features": False}, False),
    ],
)
def test_cascade_options_disable_pseudo_labels(options, expected):
    examples = [create_nuclei(0)]
    settings = resolve_settings(BoostSettings(**options), examples, 2)
    assert needs_pseudo_labels(settings, examples) == expected
    assert resolve_settings(settings, examples, 2) == settings
    assert all(getattr(settings, name) == value for name, value in options.items())


def test_many_strokes_and_dense_labels_are_not_few_strokes():
    example = create_nuclei(0)
    assert has_few_strokes([example])
    assert not has_few_strokes([example] * 30)
    assert not has_few_strokes([replace(example, mask=None)])
    assert not has_few_strokes([replace(example, mask=np.ones_like(example.mask)).crop_center(64)])


def test_tile_limit_keeps_every_label(monkeypatch):
    monkeypatch.setattr(strokes, "_MAX_TILES", 1)
    example = create_nuclei(0).map_arrays(lambda array: np.repeat(array, 4, axis=-3))
    example.mask[:3] &= example.labels[:3] == 0
    example.mask[3] &= example.labels[3] == 1
    assert compute_min_jaccard(predict_indices(train_on_strokes(example), example), example.labels) > 0.75
