import numpy as np
import pytest
import tifffile

from fusion_engine.api.estimator import KernelBoost
from fusion_engine.api.estimator_classifier import PixelClassifier
from fusion_engine.boosting.example import Example
from fusion_engine.io.archive import load_archive, save_archive
from fusion_engine.network.unet import UNet, UNetLayout
from fusion_engine.pixel_classification.learners import predict_example
from fusion_engine.pixel_classification.model_file import KIND, VERSION, load_model
from fusion_engine.pixel_classification.settings import TrainingSettings
from fusion_engine.pixel_classification.unet import prediction
from fusion_engine.pixel_classification.unet.model import NetworkModel, NetworkSettings
from fusion_engine.pixel_classification.unet.sampling import PatchSampler, PatchSource
from fusion_engine.runtime.errors import InputError, UsageError
from tests.pixel_classification.samples import compute_jaccard, create_blobs

SHAPE = 32, 32


def create_random_model(settings, widths=(32, 32)):
    layout = UNetLayout((1 if settings.slicewise else 2, 2, 2), widths)
    network = UNet.create_untrained(layout, 2 * len(settings.slice_offsets), 3, np.random.default_rng(0))
    network.weights[-1] *= 10  # so that the probabilities are sensitive to distant pixels
    return NetworkModel(settings, network, np.arange(3), np.ones((2, 2), np.float32))


@pytest.fixture(scope="module")
def model():
    return PixelClassifier(training_steps=80, threads=1).fit(*create_blobs(0, SHAPE))


@pytest.mark.parametrize(
    ("settings", "widths", "shape"),
    [
        (NetworkSettings(), (32, 32, 32, 32), (1, 21, 459)),
        (NetworkSettings(step=2, neighbours=(1, 3), view_count=4), (32, 32), (14, 251, 37)),
        (NetworkSettings(slicewise=False), (32, 32), (83, 5, 113)),
    ],
)
def test_tiles_give_the_result_of_one_block(settings, widths, shape, monkeypatch):
    model = create_random_model(settings, widths)
    example = Example(np.random.default_rng(0).normal(size=(2, *shape)))
    expected = predict_example(model, example)
    monkeypatch.setitem(prediction._MAX_BLOCK, settings.slicewise, (3 if settings.slicewise else 30, 45, 45))
    slabs, tiles = prediction._plan_blocks(model, shape, True)
    assert len(tiles) > 2
    assert len(slabs) > 2 or shape[0] == 1
    actual = predict_example(model, example)
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=2e-5)
    assert np.array_equal(actual.label_indices, expected.label_indices)


def test_views_average_the_predictions_of_mirrored_images():
    image = np.random.default_rng(0).normal(size=(2, 1, 16, 24))
    single, averaged = (create_random_model(NetworkSettings(normalise=False, view_count=n)) for n in (1, 2))

    def mirror_diagonally(array):
        return array[..., ::-1, ::-1].swapaxes(-1, -2)

    first, second = (predict_example(single, Example(a)).probabilities for a in (image, mirror_diagonally(image)))
    expected = (first + mirror_diagonally(second)) / 2
    np.testing.assert_allclose(predict_example(averaged, Example(image)).probabilities, expected, atol=1e-6)


@pytest.mark.parametrize("level_count", [1, 2, 4])
def test_receptive_radius_is_exact(level_count):
    network = create_random_model(NetworkSettings(), (32,) * level_count).network
    images = np.random.default_rng(0).normal(size=(1, 2, 1, 16, 256)).astype(np.float32)
    for weights in network.weights:
        np.abs(weights, out=weights)  # no path cancels or is clipped
    whole, part = (network.compute_logits(np.abs(images[..., start:])) for start in (0, 64))
    errors = np.abs(whole[..., 64:] / part - 1).max(axis=(0, 1, 2, 3))
    radius = network.layout.receptive_radius[2]
    assert errors[radius:].max() < 1e-5 < errors[int(0.6 * radius)]


@pytest.mark.parametrize("slicewise", [True, False])
@pytest.mark.parametrize("step", [1, 2])
def test_patch_truth_is_aligned_with_its_image_and_omits_unlabelled_pixels(step, slicewise):
    labels = create_blobs(0, (5, 120, 150))[1]
    mask = np.ones(labels.shape, bool)
    mask[..., 100:] = False
    source = PatchSource([Example(np.where(mask, labels, 4)[None], labels, mask)], 2)
    source.scale = np.array([[0, 3]], np.float32)
    settings = NetworkSettings(step, (), slicewise, normalise=False, jitter=False)
    images, truth, _ = PatchSampler(source, settings).sample_batch(8, np.random.default_rng(0))
    weights = truth.sum(axis=1)
    is_labelled = weights > 0.9999
    assert 0.2 < is_labelled.mean() < 0.99
    np.testing.assert_allclose(images[:, 0][is_labelled], truth[:, 1][is_labelled], atol=2e-3)
    assert weights[images[:, 0] > 3.999].max() < 1e-3


def test_network_generalises_and_ignores_gain_and_offset(model):
    image, labels = create_blobs(1, (45, 51))
    assert compute_jaccard(model.predict(image), labels) > 0.8
    np.testing.assert_allclose(model.predict_proba(image / 8 + 3), model.predict_proba(image), atol=1e-3)


def test_thread_count_does_not_change_the_model_file(model, tmp_path):
    model.save(tmp_path / "one")
    PixelClassifier(training_steps=80, threads=2).fit(*create_blobs(0, SHAPE)).save(tmp_path / "two")
    assert (tmp_path / "one").read_bytes() == (tmp_path / "two").read_bytes()


@pytest.mark.parametrize("estimator", [PixelClassifier, KernelBoost])
def test_loaded_model_predicts_alike(model, estimator, tmp_path):
    model.save(tmp_path / "model")
    loaded, image = estimator.load(tmp_path / "model"), create_blobs(1)[0]
    assert np.array_equal(loaded.predict_proba(image), model.predict_proba(image))
    assert (loaded.method, loaded.settings_) == ("unet", model.settings_)


def test_network_learns_from_scribbles_and_the_second_channel():
    image, labels = create_blobs(0, SHAPE)
    rng = np.random.default_rng(0)
    channels = np.stack([rng.normal(size=SHAPE), image])
    scribbles = np.where(rng.random(SHAPE) < 0.15, labels + 4, 0)
    model = PixelClassifier(training_steps=50, unlabelled=0, axes="CYX").fit(channels, scribbles)
    assert model.classes_.tolist() == [4, 5]
    assert compute_jaccard(model.predict(channels), labels + 4, 5) > 0.75


@pytest.mark.parametrize("parameters", [{"neighbours": [1]}, {"slicewise": False}])
def test_network_reads_adjacent_slices(parameters):
    """A pixel is foreground where both adjacent slices are bright, which its own slice does not show."""
    squares = np.random.default_rng(0).random((18, 4, 4)) < 0.7
    image = squares.repeat(8, axis=1).repeat(8, axis=2)
    labels = (image[np.r_[0, :17]] & image[np.r_[1:18, 17]]).astype(np.uint8)
    model = PixelClassifier(training_steps=80, augment=False, **parameters).fit(image.astype(np.float32), labels)
    assert compute_jaccard(model.predict(image.astype(np.float32)), labels) > 0.9


@pytest.mark.parametrize(
    "change",
    [
        {"step": 3},
        {"neighbours": [99]},
        {"neighbours": [1]},
        {"slicewise": False},
        {"widths": [32, 48]},
        {"widths": []},
    ],
)
def test_corrupt_network_is_rejected(model, tmp_path, change):
    model.save(tmp_path / "m")
    metadata, arrays = load_archive(tmp_path / "m", KIND, VERSION)
    save_archive(tmp_path / "m", KIND, VERSION, metadata | {"unet": metadata["unet"] | change}, arrays)
    with pytest.raises(InputError, match="m: "):
        load_model(tmp_path / "m")


@pytest.mark.parametrize(
    "options",
    [
        {"method": "unet", "boost_options": {"trees": 5}},
        {"method": "kb", "training_steps": 5},
        {"method": "resnet"},
        {"preset": "slow"},
        {"training_steps": 0},
        {"step": 3},
        {"slicewise": False, "neighbours": [1]},
    ],
)
def test_invalid_settings_are_rejected(options):
    with pytest.raises(UsageError):
        TrainingSettings(**options)


def test_command_trains_the_learner_that_its_options_select(cli, tmp_path):
    for name, array in zip(("a.tif", "labels.tif"), create_blobs(0, SHAPE)):
        tifffile.imwrite(tmp_path / name, array)
    (tmp_path / "a.csv").write_text("image,labels\na.tif,labels.tif")
    (tmp_path / "names.csv").write_text("label,name\n1,blob\n7,unused")

    def train_model(*options, **keywords):
        cli("train", "--images", "a.csv", "--out", "model", "--overwrite", *options, cwd=tmp_path, **keywords)
        return load_model(tmp_path / "model")

    model = train_model("--method", "unet", "--training-steps", 2, "--step", 2, "--label-names", "names.csv")
    assert model.learner.settings == NetworkSettings(step=2, view_count=4)
    assert model.label_names == {1: "blob"}
    assert train_model("--trees", 2, "--levels", 1, "--no-forest", "--samples", 200).cascade.settings.trees == 2
    train_model("--method", "unet", "--levels", 4, status=2)  # even at its default value
    train_model("--method", "unet", "--kernels", "kernels.png", status=2)
