from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from fusion_engine.analysis.clinical import CardiacLabels, ChamberVolumes
from fusion_engine.analysis.trials import Trial, Trials
from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Image, LabelMap, Scan
from fusion_engine.io.manifest import read_manifest
from fusion_engine.jobs.atlas_source import AtlasSource
from fusion_engine.jobs.batch.job import BatchOptions
from fusion_engine.jobs.cross_validation import crossval, tune
from fusion_engine.jobs.cross_validation.experiment import Experiment
from fusion_engine.jobs.cross_validation.folds import assign_folds, select_held_out_rows
from fusion_engine.jobs.cross_validation.sweeps import SWEEPS, build_sample_problem
from fusion_engine.jobs.outputs import OutputGuard
from fusion_engine.jobs.synthetic_data import write_cohort
from fusion_engine.multiatlas.pipeline import Segmenter
from fusion_engine.multiatlas.settings import SegmentSettings, read_settings
from fusion_engine.runtime.errors import InputError, UsageError
from tests.support.files import read_table


@pytest.fixture(scope="module")
def rows(cohort):
    return read_manifest(cohort / "atlases.csv")


def build_trials(scores):
    """Build `Trials` from each variant's list of Dice scores, one per subject."""
    undefined = ChamberVolumes(np.nan, np.nan, np.nan)
    trials = [
        Trial(name, str(subject), str(subject), None, None, {1: {"dice": dice}}, undefined, undefined)
        for name, values in scores.items()
        for subject, dice in enumerate(values)
    ]
    return Trials(trials, CardiacLabels())


def test_folds_group_subjects_independently_of_row_order(rows):
    folds = assign_folds(rows, 2)
    assert folds == assign_folds(rows[::-1], 2) == {"000": 1, "001": 2, "002": 1, "003": 2, "004": 1}
    assert [row.id for row in select_held_out_rows(rows, folds, 2)] == ["001_ED", "001_ES", "003_ED", "003_ES"]
    with pytest.raises(UsageError, match="only 5 subjects"):
        assign_folds(rows, 6)
    with pytest.raises(InputError, match="two subjects"):
        assign_folds(rows[:2], None)


def test_subjects_with_identical_images_share_fold(rows, caplog):
    duplicate = replace(rows[2], id="copy", subject="009")
    folds = assign_folds([*rows, duplicate], None)
    assert folds["009"] == folds["001"]
    assert len(set(folds.values())) == 5
    assert "001_ED and copy are the same image" in caplog.text


def test_variants_share_one_registration_to_atlases_outside_fold(cohort, rows, tmp_path, monkeypatch):
    calls, register_atlases = [], Segmenter.register_atlases

    def record_call(self, target, alignment, *arguments):
        calls.append((target.labels, {self.atlas_infos[index].subject for index in alignment.transforms}))
        return register_atlases(self, target, alignment, *arguments)

    monkeypatch.setattr(Segmenter, "register_atlases", record_call)
    variants = crossval.build_method_variants(SegmentSettings().apply_options(refine=False), ["mv", "jlf"])
    variants["one"] = variants["mv"].apply_options(atlas_count=1)
    atlases = AtlasSource.from_manifest(cohort / "atlases.csv", None)
    experiment = Experiment(atlases, variants, assign_folds(rows, 2), CardiacLabels())
    trials = experiment.run_trials(rows[2:3], tmp_path, BatchOptions())
    assert calls == [(None, {"000", "002", "004"})]
    scores = {trials.compute_mean(name) for name in variants}
    assert len(scores) == 3
    assert 0.7 < min(scores) < max(scores) < 1


def test_crossval_merges_shards_into_tables_and_t_tests(cli, cohort, tmp_path):
    arguments = ["crossval", "--atlases", cohort / "atlases.csv", "--out", tmp_path, "--subjects", 3]
    arguments += ["--methods", "mv,jlf", "--atlas-count", 3, "--cavity", 3, "--myocardium", 2]
    assert "without --shard" in cli(*arguments, "--shard", "1/2").stdout
    assert not (tmp_path / "methods.csv").exists()
    assert "keeping 4 results" in cli(*arguments).stderr
    assert all((tmp_path / name).exists() for name in crossval.OUTPUT_FILES)

    scores = read_table(tmp_path / "scores.csv")
    mv, jlf = (
        np.reshape([float(row["dice"]) for row in scores if row["method"] == name], (3, 6)).mean(1)
        for name in ("mv", "jlf")
    )
    test = read_table(tmp_path / "tests.csv")[0]
    assert (test["measure"], test["first"], test["subjects"]) == ("dice", "jlf", "3")
    assert float(test["p"]) == pytest.approx(stats.ttest_rel(jlf, mv).pvalue, rel=1e-4)
    summary = read_table(tmp_path / "methods.csv")[1]
    assert float(summary["dice"]) == pytest.approx(jlf.mean())
    volumes = np.reshape([float(row["esv_ml"]) for row in read_table(tmp_path / "clinical.csv")], (3, 3))
    assert float(summary["error_esv_ml"]) == pytest.approx(np.abs(volumes[:, 2] - volumes[:, 0]).mean())


def test_sweeps_cover_published_ranges(public_data):
    rows = read_manifest(public_data / "acdc" / "atlases.csv")
    folds = assign_folds(rows, None)
    assert folds["074"] == folds["076"]  # the same scans
    plan = tune.plan_sweeps(SegmentSettings(), build_sample_problem(rows, folds), [], [])

    def get_swept_values(sweep, method, option):
        return sorted({point.options[option] for point in plan.sweeps[sweep, method]})

    assert {sweep for sweep, _ in plan.sweeps} == set(SWEEPS)
    assert get_swept_values("candidates", "pbaf", "candidates") == list(range(100, 801, 100))
    assert get_swept_values("bandwidth", "pbaf", "bandwidth") == [2**power for power in range(8)]
    assert get_swept_values("svm", "svmaf", "gamma")[::5] == [2**-11, 2**-1]
    assert get_swept_values("svm", "svmaf", "cost")[::3] == [2**-5, 2]
    assert get_swept_values("atlases", "svmaf", "atlas_count")[-1] == 40
    assert get_swept_values("control-spacing", "svmaf", "control_spacing") == [(1, n, n) for n in range(2, 6)]


@pytest.mark.parametrize(("combined_dice", "patch"), [(0.95, (1, 3, 3)), (0.7, None)])
def test_combined_gains_are_selected_only_if_best(rows, tmp_path, combined_dice, patch):
    sample = build_sample_problem(rows, assign_folds(rows, None))
    plan = tune.plan_sweeps(SegmentSettings(), sample, ["patch", "joint"], ["jlf"])
    scores = {name: [0.8, 0.8] for name in plan.build_variants()}
    scores |= {"jlf patch 3x3x1": [0.85, 0.84], "jlf joint α = 0.05, 2": [0.9, 0.91]}
    combined = plan.combine_gains(build_trials(scores))
    trials = build_trials(scores | {name: [combined_dice] * 2 for name in combined})
    tune.write_results(plan, combined, trials, tmp_path, OutputGuard([], False))
    best = read_settings(tmp_path / "settings.toml")
    assert (best["method"], best["alpha"], best["beta"], best.get("patch")) == ("jlf", 0.05, 2, patch)


@pytest.mark.parametrize(("slicewise", "expected_patch"), [(None, (3, 3, 3)), (True, (1, 3, 3))])
def test_swept_windows_follow_the_choice_of_3d_for_many_thick_slices(tmp_path, slicewise, expected_patch):
    grid = Grid.from_spacing((30, 20, 20), (5, 1.9, 1.9))
    labels = LabelMap.from_values(np.pad(np.ones((28, 8, 8), np.uint8), [(1, 1), (6, 6), (6, 6)]), grid)
    images = np.random.default_rng(0).random((2, *grid.shape), np.float32)
    scans = [Scan(name, (Image(voxels, grid),), labels) for name, voxels in zip("ab", images)]
    source = AtlasSource.from_manifest(write_cohort(tmp_path / "atlases.csv", scans))
    base = tune.choose_slicewise(SegmentSettings().apply_options(slicewise=slicewise), source)
    plan = tune.plan_sweeps(base, build_sample_problem(source.rows, {"a": 1, "b": 2}), ["patch"], ["jlf"])
    assert plan.sweeps["patch", "jlf"][0].options == {"patch": expected_patch}


def test_invalid_sweeps_are_rejected(rows):
    sample = build_sample_problem(rows, assign_folds(rows, None))
    for sweep, cause in [("svm", "changes nothing for mv"), ("other", "unknown sweep")]:
        with pytest.raises(UsageError, match=cause):
            tune.plan_sweeps(SegmentSettings(), sample, [sweep], ["mv"])


def test_segment_accepts_settings_written_by_tune(cli, cohort, tmp_path):
    atlases = ["--atlases", cohort / "atlases.csv"]
    cli("tune", *atlases, "--out", tmp_path, "--sweeps", "atlases", "--methods", "mv", "--subjects", 1)
    swept = read_table(tmp_path / "sweeps.csv")[1:]
    assert [row["setting"] for row in swept] == ["1", "2", "4"]
    best = max(swept, key=lambda row: float(row["dice"]))
    assert min(read_settings(tmp_path / "settings.toml")["atlas_count"], 4) == int(best["setting"])
    assert (tmp_path / "atlases_mv.png").exists()
    target = read_manifest(cohort / "targets.csv")[0].image
    out = ["--out", tmp_path / "out", "--settings", tmp_path / "settings.toml"]
    cli("segment", *atlases, "--targets", target, *out)
    assert '"mv"' in (tmp_path / "out" / "run.json").read_text()
