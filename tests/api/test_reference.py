"""Every public name documents its parameters and has an example that runs."""

import doctest
import inspect
import re

import pytest

from docs.generate_api import OUTPUT_PATH, RETURNED_CLASSES, iter_public_objects, render_page

PUBLIC_OBJECTS = dict(iter_public_objects())


def test_reference_page_is_current():
    assert OUTPUT_PATH.read_text(encoding="utf-8") == render_page(), "run docs/generate_api.py"


@pytest.mark.parametrize(
    "name", [name for name in PUBLIC_OBJECTS if "Error" not in name and name not in RETURNED_CLASSES]
)
def test_docstring_lists_every_parameter(name):
    value = PUBLIC_OBJECTS[name]
    entries = re.findall(r"^(\S.*?)(?: : .*)?\n    \S", inspect.getdoc(value), re.M)
    parameters = inspect.signature(value).parameters if callable(value) else ()
    assert set(parameters) - {"self"} <= set(re.findall(r"\w+", " ".join(entries)))


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_example_runs(name, tmp_path, monkeypatch, request):
    if name in ("joint_label_fusion", "patch_ants"):
        request.getfixturevalue("restorable_antspy")
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC_OBJECTS[name]), {}, name, None, 0)
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(example)
    assert results.attempted and not results.failed
