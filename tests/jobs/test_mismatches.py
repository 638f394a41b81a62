"""Targets that are incompatible with the atlases are rejected before registration."""

from dataclasses import replace

import pytest

from fusion_engine.core.geometry import Grid
from fusion_engine.jobs.synthetic_data import generate_heart
from fusion_engine.multiatlas.library_file import load_library, write_library
from fusion_engine.multiatlas.pipeline import Segmenter
from fusion_engine.multiatlas.stored_library import StoredLibrary
from fusion_engine.runtime.errors import InputError


def test_library_rejects_target_with_other_modalities(tmp_path):
    atlas = replace(generate_heart(0), channels=generate_heart(0).channels * 2, modalities=("t2",))
    write_library(tmp_path / "library", StoredLibrary([atlas]))
    with pytest.raises(InputError, match=r"image_flair.*image_t2"):
        load_library(tmp_path / "library").segmenter.align_target([replace(atlas, modalities=("flair",))])


def test_target_in_other_length_unit_is_rejected():
    image = generate_heart(1).image
    image = replace(image, grid=Grid.from_spacing(image.grid.shape, (1000, 160, 160)))
    with pytest.raises(InputError, match="wrong voxel size or unit"):
        Segmenter([generate_heart(0)]).align_target([replace(generate_heart(1), channels=(image,), labels=None)])
