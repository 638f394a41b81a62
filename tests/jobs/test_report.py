import json
import os
import shutil

import nibabel
import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.support.select import Select

from fusion_engine.analysis.clinical import CardiacLabels
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.io.label_legends import write_color_table
from fusion_engine.io.tables import write_table
from fusion_engine.jobs.evaluation.report import write_report
from fusion_engine.jobs.evaluation.report_hearts import find_cardiac_labels
from fusion_engine.runtime.errors import InputError, OutputError
from tests.support.files import read_table

MARKUP = '</script><img src=x onerror="document.title=1"><b>'


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    labels = np.zeros((24, 24, 3, 4), np.uint8)
    for frame in range(4):
        labels[6 : 18 - 2 * frame, 6:18, :, frame] = 1
    image = np.random.default_rng(0).random(labels.shape, np.float32) + labels
    files = {"cine": image, "cine_labels": labels, "one": image[..., 0], "one_labels": labels[..., 0]}
    for name, values in files.items():
        nibabel.Nifti1Image(values, np.diag([2, 2, 10, 1])).to_filename(directory / f"{name}.nii")
    rows = [
        ("good", "ok", "", 0.93, "one.nii", "one_labels.nii"),
        ("beating", "ok", "", 0.85, "cine.nii", "cine_labels.nii"),
        (MARKUP, "suspect", MARKUP, 0.9, "one.nii", "one_labels.nii"),
        ("moved", "ok", "", 0.95, "missing.nii", "one_labels.nii"),
        *[(f"bad{number}", "failed", "truncated", "", "x.nii", "") for number in range(996)],
    ]
    columns = ("id", "status", "message", "predicted_dice", "image", "labels")
    write_table(directory / "summary.csv", [dict(zip(columns, row)) for row in rows])
    run_record = {"settings": {"method": "pbaf", "note": MARKUP}, "targets": {"good": "", "late": ""}}
    (directory / "run.json").write_text(json.dumps(run_record))
    return directory


@pytest.fixture(scope="module")
def report_path(cli, run_directory):
    assert "moved has no overlay" in cli("report", run_directory).stderr
    return run_directory / "report.html"


@pytest.fixture
def browser(tmp_path):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"]
    flags += ["disable-background-networking", "disable-component-update"]
    flags += ["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for flag in [*flags, f"user-data-dir={tmp_path}"]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def test_report_is_self_contained_and_escapes_markup(report_path):
    text = report_path.read_text(encoding="utf-8")
    assert MARKUP not in text
    assert text.count("&lt;/script&gt;") == 3
    assert text.count(' src="') == text.count(' src="data:image/jpeg') == 20  # 4 frames of 5 views
    assert "17.3 mL" in text  # 12 × 12 × 3 voxels of 0.04 mL


def test_report_renders_and_filters_in_browser(report_path, browser):
    def get_texts(selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return browser.execute_script(script, selector)

    browser.get(report_path.as_uri())
    assert len(get_texts("article")) == 1000
    assert get_texts("h2")[995:] == ["bad995", MARKUP, "beating", "good", "moved"]
    assert get_texts("#unfinished p") == ["late"]
    assert "pbaf" in get_texts("td")

    browser.find_element("css selector", "input[value=failed]").click()
    assert get_texts("output") == ["4 of 1000 shown"]
    browser.find_element("id", "find").send_keys("BEAT")
    assert get_texts("article:not([hidden]) h2") == ["beating"]
    assert get_texts("article:not([hidden]) h3") == ["Frame 1", "Frame 4"]
    captions = [caption.split(",")[0] for caption in get_texts("article:not([hidden]) figcaption")]
    assert captions[:5] == ["Axial", "Axial", "Axial", "Coronal", "Sagittal"]
    plane = browser.find_element("css selector", "article:not([hidden]) .plane")
    letters = {letter.text: letter.rect for letter in plane.find_elements("tag name", "b")}
    assert letters["A"]["y"] < letters["R"]["y"] < letters["P"]["y"]
    assert letters["R"]["x"] < letters["A"]["x"] < letters["L"]["x"]
    assert browser.find_element("css selector", "polyline").rect["width"] > 200
    decode = """const image = document.querySelector("article:not([hidden]) img");
        return image.decode().then(() => image.naturalWidth)"""
    assert browser.execute_script(decode) > 200
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_missing_summary_and_input_as_output_are_rejected(run_directory, tmp_path):
    with pytest.raises(InputError, match=r"summary\.csv"):
        write_report(tmp_path)
    with pytest.raises(OutputError, match="is an input"):
        write_report(run_directory, run_directory / "summary.csv", overwrite=True)


def test_only_previous_report_is_replaced_without_overwrite(run_directory, report_path, tmp_path):
    shutil.copy(report_path, tmp_path / "old.html")
    (tmp_path / "notes.html").write_text("user data")
    write_table(tmp_path / "summary.csv", read_table(run_directory / "summary.csv")[-1:])
    assert write_report(tmp_path, tmp_path / "old.html").read_text().count("<article") == 1
    with pytest.raises(OutputError, match="--overwrite"):
        write_report(tmp_path, tmp_path / "notes.html")


@pytest.fixture
def heart_run(tmp_path):
    labels = np.zeros((24, 24, 3, 2), np.uint8)
    labels[4:20, 4:20], labels[7:17, 7:17, :, 0], labels[7:12, 7:17, :, 1] = 2, 5, 5
    for name, values in {"cine": np.random.default_rng(0).random(labels.shape, np.float32), "labels": labels}.items():
        nibabel.Nifti1Image(values, np.diag([2, 2, 10, 1])).to_filename(tmp_path / f"{name}.nii")
    files = {"image": "cine.nii", "labels": "labels.nii"}
    reviews = {"a": "Accepted", "b": ""}
    rows = [{"id": name, "status": "ok", "message": "", "review": review, **files} for name, review in reviews.items()]
    write_table(tmp_path / "summary.csv", [row | {"object_count": 7} for row in rows])
    structure = {"id": "a", "label": 9, "predicted_dice": 0.25, "status": "suspect", "message": MARKUP}
    write_table(tmp_path / "structures.csv", [structure])
    names = {2: "Myocardium", 5: "LV cavity", 9: "<i>Valve"}
    write_color_table(tmp_path / "label_colors.txt", LabelLegend(names, {2: (1, 2, 3)}))
    return tmp_path


def test_report_shows_names_structures_heart_function_and_reviews_in_browser(heart_run, browser):
    browser.get(write_report(heart_run).as_uri())
    Select(browser.find_element("id", "review")).select_by_value("accepted")
    [card] = browser.find_elements("css selector", "article:not([hidden])")
    assert [element.text for element in card.find_elements("css selector", ".objects, .review")] == [
        "7 objects",
        "accepted",
    ]
    assert [row.text for row in card.find_elements("css selector", ".structures tr")] == [
        "Myocardium 18.7 to 24.7 mL",
        "LV cavity 6 to 12 mL",
        f"<i>Valve 0 to 0 mL predicted Dice 0.25 suspect {MARKUP}",
    ]
    assert "1, 2, 3" in card.find_element("css selector", "td i").value_of_css_property("background-color")
    heart = card.find_element("css selector", ".heart").text
    assert "LV ejection fraction, % 50.0" in heart
    assert "LV mass, g 19.7" in heart  # 156 × 3 voxels of 0.04 mL, at 1.05 g/mL


def test_heart_function_needs_roles_or_names(cli, heart_run):
    (heart_run / "label_colors.txt").unlink()
    assert "ejection" not in write_report(heart_run).read_text()
    cli("report", heart_run, "--cavity", 5)
    assert "ejection" in (heart_run / "report.html").read_text()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["Right Ventricle", "LV_myocardium", "left-ventricle"], CardiacLabels(3, 2, 1)),
        (["MYO", "lv"], CardiacLabels(2, 1)),
        (["Right ventricle", "Left ventricle"], CardiacLabels()),  # as in a brain
        (["Myocardium", "LV", "Left ventricle"], CardiacLabels()),
    ],
)
def test_roles_are_taken_only_from_unambiguous_names(names, expected):
    assert find_cardiac_labels(dict(enumerate(names, 1))) == expected
