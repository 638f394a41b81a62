"""`prepare`, the library file, and the quality status of each target."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fusion_engine as fe
from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Image, LabelMap, Scan
from fusion_engine.core.probabilities import Probabilities
from fusion_engine.imaging.overlap import compute_label_dice
from fusion_engine.io.archive import load_archive, save_archive
from fusion_engine.io.writing import write_image
from fusion_engine.jobs.atlas_source import AtlasSource
from fusion_engine.jobs.prepare import run_preparation
from fusion_engine.jobs.synthetic_data import generate_heart, write_cohort
from fusion_engine.multiatlas.corrector.model import remove_small_components
from fusion_engine.multiatlas.library import segment_target
from fusion_engine.multiatlas.library_file import KIND, VERSION, load_library, read_library, write_library
from fusion_engine.multiatlas.quality import compute_label_expected_dice, compute_mean_dice
from fusion_engine.network.patches import count_input_channels
from fusion_engine.network.unet import UNet, UNetLayout

TARGET = generate_heart(11)


@pytest.fixture(scope="module")
def prepared_library(cli, cohort, tmp_path_factory):
    """Prepare a library from a copy of the atlases, then delete the copy. In two steps, networks gain nothing."""
    directory = tmp_path_factory.mktemp("library")
    shutil.copytree(cohort, directory / "copy")
    arguments = "--out", directory / "hearts", "--training-steps", 2
    result = cli("prepare", "--atlases", directory / "copy/atlases.csv", *arguments)
    shutil.rmtree(directory / "copy")
    return directory / "hearts", result


def segment_voxels(voxels, atlases, **options):
    return fe.segment(voxels, atlases, spacing=TARGET.grid.spacing, **options)


def test_prepare_keeps_only_stages_that_improve_dice(prepared_library):
    path, result = prepared_library
    assert "Mean Dice to expect" in result.stdout
    corrector = load_library(path).corrector
    assert corrector.booster and not corrector.networks


def test_self_contained_library_improves_on_fusion_and_predicts_dice(prepared_library, cohort):
    corrected, uncorrected = (
        segment_voxels(TARGET.image.voxels, a) for a in (prepared_library[0], cohort / "atlases.csv")
    )
    scores = [
        compute_label_dice(result.labels, TARGET.labels.indices, 4)[1:].mean() for result in (corrected, uncorrected)
    ]
    assert scores[0] > scores[1]
    assert corrected.status == "ok"
    assert corrected.predicted_dice == pytest.approx(scores[0], abs=0.02)


def test_explicit_method_matches_manifest_result(prepared_library, cohort):
    results = [
        segment_voxels(TARGET.image.voxels, a, method="jlf") for a in (prepared_library[0], cohort / "atlases.csv")
    ]
    assert np.array_equal(results[0].labels, results[1].labels)


def test_target_that_is_an_atlas_is_segmented_without_corrector(prepared_library, cohort, caplog):
    voxels = generate_heart(2).image.voxels
    actual = segment_voxels(voxels, prepared_library[0])
    assert "left out of its own atlases: 002_ED, 002_ES" in caplog.text
    assert "corrector was trained on its labels" in caplog.text
    expected = segment_voxels(voxels, cohort / "atlases.csv", subject="002")
    assert np.array_equal(actual.labels, expected.labels)
    assert actual.predicted_dice == expected.predicted_dice


@pytest.mark.parametrize("uses_library", [False, True])
def test_noise_image_is_suspect(prepared_library, cohort, uses_library):
    noise = np.random.default_rng(0).random(TARGET.grid.shape)
    result = segment_voxels(noise, prepared_library[0] if uses_library else cohort / "atlases.csv")
    assert result.status == "suspect"
    assert "not clearly found" in result.message


def test_prepare_reuses_identical_library_and_protects_different_one(cli, cohort, prepared_library):
    arguments = "prepare", "--atlases", cohort / "atlases.csv", "--out", prepared_library[0]
    assert "keeping" in cli(*arguments, "--training-steps", 2).stderr
    assert "--overwrite" in cli(*arguments, "--training-steps", 3, status=1).stderr


@pytest.fixture(scope="module")
def library_with_network(prepared_library):
    library, path = read_library(prepared_library[0]), prepared_library[0].with_name("with network")
    network = UNet.create_untrained(
        UNetLayout.get_default(slicewise=True), count_input_channels(1, 4, True), 4, np.random.default_rng(0)
    )
    corrector = replace(
        library.corrector,
        networks=(network,),
        network_weight=0.6,
        single_component_labels=(1, 3),
        opposite_indices=(0, 3, 2, 1),
        neighbor_weight=0.2,
    )
    library = replace(library, corrector=corrector)
    write_library(path, library)
    return path, library.build_library()


def test_all_corrector_stages_round_trip(library_with_network):
    path, library = library_with_network
    results = [
        segment_target(candidate, [TARGET], candidate.segmenter.align_target([TARGET])).get_probability(2)
        for candidate in (library, load_library(path))
    ]
    assert np.array_equal(*results)


@pytest.mark.parametrize("atlas_count", [1, 40])
def test_dice_is_predicted_with_changed_settings(prepared_library, atlas_count):
    result = segment_voxels(TARGET.image.voxels, prepared_library[0], atlas_count=atlas_count)
    true_dice = compute_label_dice(result.labels, TARGET.labels.indices, 4)[1:].mean()
    assert result.predicted_dice == pytest.approx(true_dice, abs=0.03)


def test_masked_atlas_slices_are_not_scored(cohort, tmp_path):
    mask = np.ones(TARGET.grid.shape, np.uint8)
    mask[:2] = 0
    write_image(tmp_path / "mask.nii", mask, TARGET.image)
    source = AtlasSource.from_path(cohort / "atlases.csv")
    rows = tuple(replace(row, mask=tmp_path / "mask.nii") for row in source.rows[:6])
    report = run_preparation(replace(source, rows=rows), tmp_path / "library", None, 0, False)
    assert report["expected_dice"] > 0.95


def test_prepare_never_overwrites_settings_file(cli, cohort, tmp_path):
    (file := tmp_path / "s.toml").write_text("atlas_count = 3")
    arguments = "prepare", "--atlases", cohort / "atlases.csv", "--settings", file, "--out", file
    assert "is an input" in cli(*arguments, "--overwrite", status=1).stderr


def make_ellipsoid(seed):
    """Make a scan whose label ends at a faint edge, inside the strong edge that registration aligns."""
    rng, grid = np.random.default_rng(seed), Grid.from_spacing((28, 44, 30), (1, 1, 1))
    offsets = np.indices(grid.shape).T - np.divide(grid.shape, 2)
    radius = np.linalg.norm(offsets / (8, 15, 9), axis=-1).T
    inside = radius < rng.uniform(0.6, 1)
    voxels = (radius < 1.2) + 0.15 * inside + rng.normal(0, 0.02, grid.shape)
    labels = LabelMap.from_values(inside.astype(np.uint8), grid)
    return Scan(f"ellipsoid{seed}", (Image(voxels.astype(np.float32), grid),), labels)


def test_library_of_volumes_keeps_3d_networks(cli, tmp_path):
    atlases, library = (
        write_cohort(tmp_path / "ellipsoids.csv", [make_ellipsoid(0), make_ellipsoid(1)]),
        tmp_path / "ellipsoids",
    )
    (affine := tmp_path / "affine.toml").write_text('registration = "affine"\nmethod = "mv"')
    cli("prepare", "--atlases", atlases, "--out", library, "--training-steps", 60, "--settings", affine)
    corrector = load_library(library).corrector
    assert [network.layout.block for network in corrector.networks] == [(2, 2, 2)] * 2
    assert np.abs(corrector.pose.axes[0, :, 2]).argmax() == 1  # the long axis runs along the input patch's x


@settings(max_examples=12)
@given(st.data())
def test_load_library_rejects_missing_or_truncated_array(library_with_network, data):
    metadata, arrays = load_archive(library_with_network[0], KIND, VERSION)
    name = data.draw(st.sampled_from([name for name in arrays if not name.startswith("booster")]))
    array = arrays.pop(name)
    if data.draw(st.booleans()):
        arrays[name] = array[:-1]
    corrupt = library_with_network[0].with_name("corrupt")
    save_archive(corrupt, KIND, VERSION, metadata, arrays)
    with pytest.raises(fe.InputError, match="corrupt: cannot be read"):
        load_library(corrupt)


def test_expected_dice_matches_dense_formula():
    probabilities = np.random.default_rng(0).dirichlet([0.3] * 3, (4, 5, 6)).transpose(3, 0, 1, 2)
    probabilities[:, 0] = np.eye(3)[1, :, None, None]
    one_hot = np.equal.outer(range(3), probabilities.argmax(axis=0))
    expected = 2 * (probabilities * one_hot).sum((1, 2, 3)) / (probabilities + one_hot).sum((1, 2, 3))
    assert compute_mean_dice(compute_label_expected_dice(Probabilities.from_dense(probabilities), 3)) == pytest.approx(
        expected[1:].mean(), 1e-3
    )


def test_remove_small_components_affects_only_islands_of_listed_labels():
    row = np.array([1, 1, 1, 1, 0, 1, 0, 1, 1, 0, 2, 2, 2, 2, 0, 2])
    probabilities = np.equal.outer(range(3), row[None, None]).astype(np.float32)
    row[5] = 0
    assert np.array_equal(remove_small_components((1,), probabilities).argmax(axis=0)[0, 0], row)
