from dataclasses import replace

import numpy as np
import pytest

from fusion_engine.io.tables import write_table
from fusion_engine.jobs.atlas_source import AtlasSource, build_library
from fusion_engine.multiatlas.library_file import write_library
from fusion_engine.multiatlas.stored_library import StoredLibrary
from fusion_engine.runtime.errors import InputError
from tests.support.symmetric import generate_head


@pytest.fixture
def write_manifest(cohort, tmp_path):
    def write_manifest(name, *rows):
        """Write the rows (id, image's id, labels' id)."""
        files = {row.id: row for row in AtlasSource.from_path(cohort / "atlases.csv").rows}
        cells = [
            {"id": row_id, "image": files[image].image, "labels": files[labels].labels}
            for row_id, image, labels in rows
        ]
        write_table(tmp_path / name, cells)
        return tmp_path / name

    return write_manifest


@pytest.mark.parametrize("is_library", [False, True])
def test_later_labels_replace_an_atlas_and_other_images_get_unique_ids(write_manifest, tmp_path, is_library):
    first = write_manifest("first.csv", ("a", "000_ED", "000_ED"), ("b", "001_ED", "001_ED"))
    second = write_manifest("second.csv", ("a", "000_ED", "000_ES"), ("b", "002_ED", "002_ED"))
    old, new = (AtlasSource.from_path(path).load_scans() for path in (first, second))
    if is_library:
        stored = replace(AtlasSource.from_path(first).read_stored_library(), options={"atlas_count": 2})
        write_library(first := tmp_path / "first.library", stored)
    joined = AtlasSource.from_paths([first, second]).read_stored_library()
    assert [atlas.id for atlas in joined.atlases] == ["a", "b", "b_2"]
    for atlas, expected in zip(joined.atlases, [new[0], old[1], new[1]], strict=True):
        assert np.array_equal(atlas.labels.indices, expected.labels.indices)
        assert np.array_equal(atlas.image.voxels, expected.image.voxels)
    assert joined.options == ({"atlas_count": 2} if is_library else {})


def test_library_and_manifest_need_the_same_modalities(write_manifest, cohort, tmp_path):
    source = AtlasSource.from_path(write_manifest("first.csv", ("a", "000_ED", "000_ED")))
    write_library(tmp_path / "first.library", source.read_stored_library())
    [row] = source.rows
    write_table(tmp_path / "second.csv", [{"id": "b", "image": row.image, "image_t2": row.image, "labels": row.labels}])
    with pytest.raises(InputError, match="has 2 modalities but the atlases have 1"):
        AtlasSource.from_paths([tmp_path / "first.library", tmp_path / "second.csv"]).read_stored_library()


def test_label_names_are_an_input_and_reach_the_library(cohort, tmp_path):
    (names := tmp_path / "names.csv").write_text("label,name\n2,Myocardium\n44,Unused\n")
    source = AtlasSource.from_paths([cohort / "atlases.csv"], legend_path=names)
    assert names in source.list_files()
    assert source.read_stored_library().legend.names == {2: "Myocardium"}


@pytest.mark.parametrize(
    ("options", "expected_search"),
    [({}, (3, 7, 7)), ({"method": "jlf"}, (3, 7, 7)), ({"method": "pb"}, None), ({"slicewise": False}, None)],
)
def test_chosen_windows_apply_only_to_their_method_and_dimensionality(options, expected_search):
    own = {"slicewise": True, "search": (3, 7, 7), "patch": (1, 3, 3)}
    stored = StoredLibrary([generate_head(0)], own, report={"preset_options": ["search", "slicewise"]})
    fusion = build_library(stored, options).settings.fusion
    assert (fusion.search, fusion.patch) == (expected_search, (1, 3, 3))
