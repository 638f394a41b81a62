import lzma
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile

from fusion_engine.boosting.model.serialization import pack_model
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.io.archive import load_archive, save_archive
from fusion_engine.jobs import train
from fusion_engine.pixel_classification.channels import ChannelLayout
from fusion_engine.pixel_classification.learned_fill import LearnedFill
from fusion_engine.pixel_classification.model import InputOptions, PixelModel
from fusion_engine.pixel_classification.model_file import KIND, VERSION, load_model, save_model
from fusion_engine.pixel_classification.settings import TrainingSettings
from fusion_engine.runtime.errors import InputError, OutputError
from tests.pixel_classification.samples import create_blobs, fit_model

RELEASED_MODEL = Path(__file__).parents[1] / "compatibility/c5fb8f5/kb_two_channels.model.xz"
SETTINGS = TrainingSettings(method="kb", augment=False, boost_options={"trees": 5, "samples": 500})


@pytest.fixture(scope="module")
def model():
    cascade, layout = fit_model(*create_blobs(0)).model_.cascade, ChannelLayout(("DAPI",), (2,), 3)
    fill, palette = LearnedFill((0.0,), (1, 2, 3, 4)), np.eye(3, dtype=np.uint8)
    return PixelModel(
        cascade,
        layout,
        (None, 2e-3, 3e-3),
        "CYX",
        fill,
        LabelLegend({1: "cell"}, {1: (1, 2, 3)}),
        palette,
        True,
        "ab",
        {1: 0.5},
    )


def get_metadata(model):
    return vars(model) | {"learner": None, "palette": np.asarray(model.palette).tolist()}


def test_round_trip_preserves_metadata(model, tmp_path):
    save_model(tmp_path / "m", model)
    assert get_metadata(load_model(tmp_path / "m")) == get_metadata(model)


def test_version_1_migrates_to_a_model_without_metadata(tmp_path):
    (tmp_path / "old").write_bytes(lzma.decompress(RELEASED_MODEL.read_bytes()))
    migrated = load_model(tmp_path / "old")
    assert get_metadata(migrated) == get_metadata(PixelModel(migrated.cascade))
    save_model(tmp_path / "new", migrated)
    assert load_archive(tmp_path / "new", KIND, VERSION)[0]["cascade"] == load_archive(tmp_path / "old", KIND, 1)[0]


def test_version_1_without_label_zero_keeps_predicting_fill(model, tmp_path):
    save_archive(tmp_path / "m", KIND, 1, *pack_model(replace(model.cascade, values=np.array([1, 2]))))
    assert load_model(tmp_path / "m").learned_fill.values is None


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("channels", {"names": ["a"], "indices": [3], "count": 3}),
        ("channels", {"names": ["a", "b"], "indices": [0], "count": 3}),
        ("pixel_size_mm", [None, 0, 1]),
        ("pixel_size_mm", [1]),
        ("axes", 3),
        ("learned_fill_margins", [1]),
        ("palette", [[1, 2]]),
        ("palette", [[1, 2, 300]]),
        ("legend", {"colors": {"1": [1]}}),
        ("validation_scores", [1]),
    ],
)
def test_corrupt_metadata_is_rejected(model, tmp_path, key, value):
    save_model(tmp_path / "m", model)
    metadata, arrays = load_archive(tmp_path / "m", KIND, VERSION)
    save_archive(tmp_path / "m", KIND, VERSION, metadata | {key: value}, arrays)
    with pytest.raises(InputError, match="m: "):
        load_model(tmp_path / "m")


def test_train_checks_outputs_before_computing_and_keeps_current_ones(tmp_path, monkeypatch):
    for name, array in zip(("a.tif", "labels.tif"), create_blobs(0)):
        tifffile.imwrite(tmp_path / name, array)
    (tmp_path / "a.csv").write_text("image,labels\na.tif,labels.tif")
    (tmp_path / "foreign.png").write_text("notes")

    def run_training(out="model", kernels="kernels.png", settings=SETTINGS, channels=(), **keywords):
        arguments = tmp_path / "a.csv", tmp_path / out, settings, InputOptions(channels=channels)
        return train.train_to_file(*arguments, kernels=tmp_path / kernels, **keywords)

    assert run_training()
    picture = (tmp_path / "kernels.png").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(train, "load_rows", lambda *_: pytest.fail("the images were read"))
        assert not run_training()
        assert not run_training(kernels="other.png")
        assert (tmp_path / "other.png").read_bytes() == picture
        for keywords in (
            {"settings": replace(SETTINGS, seed=1)},
            {"channels": ("1",)},
            {"unlabelled": 0},
            {"out": "foreign.png"},
            {"out": "new", "kernels": "foreign.png"},
            {"out": "a.csv/model"},
            {"out": "new", "kernels": "a.csv/kernels.png"},
        ):
            with pytest.raises(OutputError):
                run_training(**keywords)
        tifffile.imwrite(tmp_path / "labels.tif", 1 - create_blobs(0)[1])
        with pytest.raises(OutputError, match="--overwrite"):
            run_training()
    assert run_training(overwrite=True)
    assert (tmp_path / "kernels.png").read_bytes() != picture
