from dataclasses import replace

import numpy as np

from fusion_engine.multiatlas.pipeline import Segmenter
from tests.support.symmetric import generate_head


def generate_slice(seed):
    head, box = generate_head(seed), np.s_[9:10, :, :]
    return replace(head, channels=(head.image.crop(box),), labels=head.labels.crop(box))


def test_two_atlases_of_symmetric_anatomy_do_not_swap_the_sides():
    alignment = Segmenter([generate_slice(0), generate_slice(2)]).align_target([generate_slice(3)])
    assert all(np.linalg.det(transform) > 0 for transform in alignment.transforms.values())
