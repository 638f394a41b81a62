from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from fusion_engine.imaging.overlap import compute_label_dice
from fusion_engine.io.manifest import Row, read_manifest
from fusion_engine.io.writing import write_image
from fusion_engine.jobs.atlas_source import AtlasSource
from fusion_engine.jobs.batch.job import BatchOptions
from fusion_engine.jobs.batch.runner import run_batch
from fusion_engine.jobs.register import RegisterJob
from fusion_engine.jobs.synthetic_data import generate_heart
from tests.support.files import read_table


def test_registration_to_noise_is_suspect(cohort, tmp_path):
    reference = generate_heart(0).image
    noise = np.random.default_rng(0).random(reference.grid.shape, np.float32)
    write_image(tmp_path / "noise.nii", noise, reference)
    heart_row = Row("heart", cohort / "cohort/011_ED_image.nii.gz")
    rows = [heart_row, replace(heart_row, id="noise", image=tmp_path / "noise.nii")]
    job = RegisterJob(AtlasSource.from_path(cohort / "atlases.csv"), {"atlas_count": 2})
    summary = run_batch(job, rows, tmp_path / "out", BatchOptions())
    assert [row["status"] for row in summary] == ["ok", "suspect"]


def test_cine_requires_frame_column(cohort, tmp_path):
    reference = generate_heart(0).image
    write_image(tmp_path / "cine.nii", np.stack([reference.voxels] * 2), reference)
    cine_row = Row("cine", tmp_path / "cine.nii")
    job = RegisterJob(AtlasSource.from_path(cohort / "atlases.csv"), {"atlas_count": 2})
    rows = [cine_row, replace(cine_row, id="one", frame=2)]
    without_frame, with_frame = run_batch(job, rows, tmp_path / "out", BatchOptions())
    assert without_frame["status"] == "failed" and "`frame` column" in without_frame["message"]
    assert with_frame["status"] == "ok"


def test_manifest_names_each_atlas_and_its_transform(cohort, tmp_path):
    row = Row("heart", cohort / "cohort/011_ED_image.nii.gz")
    run_batch(
        RegisterJob(AtlasSource.from_path(cohort / "atlases.csv"), {"atlas_count": 2}), [row], tmp_path, BatchOptions()
    )
    atlases = {atlas.id: atlas for atlas in read_manifest(cohort / "atlases.csv")}
    for cells in read_table(tmp_path / "heart/atlases.csv"):
        transform = sitk.ReadTransform(tmp_path / "heart" / cells["transform"])
        expected = sitk.ReadImage(tmp_path / "heart" / cells["labels"])
        resampled = sitk.Resample(
            sitk.ReadImage(atlases[cells["id"]].labels), expected, transform, sitk.sitkLabelLinear
        )
        assert compute_label_dice(*map(sitk.GetArrayFromImage, (resampled, expected)), 4).min() > 0.98
