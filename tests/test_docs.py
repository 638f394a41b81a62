"""The manual's examples run in order on small synthetic files, and its links resolve."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fusion_engine.io.writing import write_image
from fusion_engine.jobs.synthetic_data import generate_heart, write_cohort

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("data_manifests/*.md")])
EXAMPLE = re.compile(r"^```(sh|python)\n(.*?)^```", re.M | re.S)
PAGES_WITH_EXAMPLES = [page for page in ROOT.glob("docs/**/*.md") if EXAMPLE.search(page.read_text())]

# The variables that the Python examples assume.
PREAMBLE = """
import numpy as np, SimpleITK as sitk, PIL.Image
target, mask, *rest = (sitk.ReadImage(f"{n}.nii.gz") for n in "target mask a1 a2 l1 l2".split())
atlases, labels = rest[:2], rest[2:]
image = np.asarray(PIL.Image.open("cell.png"))
if "KernelBoost" in EXAMPLE:
    images, labels = [image], [np.asarray(PIL.Image.open("cell_labels.png"))]
"""
# Shorten the work: the test checks that a command runs, not its accuracy.
SUBSTITUTIONS = {
    " prepare ": " prepare --training-steps 0 ",
    " train ": " train --trees 20 ",
    " tune ": " tune --subjects 2 ",
    "export NUMBA_CACHE_DIR=/opt/fusion-engine/cache\n": "",  # use the tests' cache, which is partly filled
    "PixelClassifier(": "PixelClassifier(training_steps=2, ",
    "KernelBoost(": "KernelBoost(trees=20, ",
}


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual")
    frames = [
        replace(generate_heart(n, phase == "ES"), id=f"{n}{phase}", subject=str(n), phase=phase)
        for n in range(3)
        for phase in ("ED", "ES")
    ]
    target = replace(generate_heart(7), id="target")
    write_cohort(directory / "atlases.csv", frames)
    write_cohort(directory / "targets.csv", [target])
    voxels, labels = target.image.voxels, target.labels.indices
    volumes = {"target": voxels, "mask": (labels > 0).astype(np.uint8)}
    for n in (1, 2):
        volumes |= {f"a{n}": np.roll(voxels, n, 1), f"l{n}": np.roll(labels, n, 1)}
    volumes["patient"] = np.stack([generate_heart(7, contraction).image.voxels for contraction in (0, 1, 0.5)])
    for scan in frames[::2]:
        for names, array in (
            (("scans/{}", "p{}/ED"), scan.image.voxels),
            (("drawn/{}", "p{}/ED_gt"), scan.labels.indices),
        ):
            volumes |= {name.format(scan.subject): array for name in names}
    for name, array in volumes.items():
        write_image(directory / f"{name}.nii.gz", array, target.image)

    Image.fromarray(voxels[2].astype(np.uint16)).save(directory / "cell.png")
    Image.fromarray(np.uint8(labels[2] == 3)).save(directory / "cell_labels.png")
    scribbles = np.uint8(1 + (labels[2] == 3)) * (np.arange(labels.shape[2]) % 4 == 0)
    Image.fromarray(scribbles).save(directory / "cell_scribbles.png")
    (directory / "fields").mkdir()
    for well in ("B1", "B3"):
        shutil.copy(directory / "cell.png", directory / f"fields/well_{well}.png")
    for name, kind in (("train", "labels"), ("test", "labels"), ("scribbles", "scribbles")):
        (directory / f"{name}.csv").write_text(f"image,labels\ncell.png,cell_{kind}.png\n")
    return directory


@pytest.mark.parametrize("page", sorted(PAGES_WITH_EXAMPLES), ids=lambda page: page.stem)
def test_examples_run(page, example_files, tmp_path, cli):
    directory = shutil.copytree(example_files, tmp_path / "work")
    if page.stem == "measuring":  # it starts from a finished run
        cli("segment", "--atlases", "atlases.csv", "--targets", "targets.csv", "--out", "out", cwd=directory)
    cache = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
    programs = [directory / "fusion-shim", Path(sys.executable).parent, os.environ["PATH"]]
    env = {"HOME": str(directory), "XDG_CACHE_HOME": str(cache), "PATH": ":".join(map(str, programs))}
    for language, text in EXAMPLE.findall(page.read_text()):
        for old, new in (SUBSTITUTIONS | {"--targets patient ": "--targets patient.nii.gz "}).items():
            text = text.replace(old, new)
        command = ["bash", "-ec", text]
        if language == "python":
            command = [sys.executable, "-c", f"EXAMPLE = {text!r}\n{PREAMBLE}\n{text}"]
        result = subprocess.run(command, cwd=directory, env=os.environ | env, capture_output=True, text=True)
        assert result.returncode == 0, f"{text}\n{result.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
