import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

# More threads make ANTs lose votes, and ANTsPy reads this once, in whichever test uses it first.
os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--allowed-skips", metavar="REGEX", help="Fail each skipped test whose reason does not match.")


def fail_unexpected_skip(report, config):
    pattern = config.getoption("--allowed-skips")
    if report.skipped and pattern is not None and not re.search(pattern, reason := report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"unexpected skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_unexpected_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_unexpected_skip((yield), collector.config)


@pytest.fixture(scope="session")
def public_data():
    directory = os.environ.get("FUSION_ENGINE_DATA")
    if not directory:
        pytest.skip("FUSION_ENGINE_DATA is not set; see data_manifests/README.md for the public data")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def find_data_set(public_data):
    """Return a function that gives a data set's directory, and skips the test if the set is absent."""

    def find_directory(name):
        if not (public_data / name).is_dir():
            pytest.skip(f"FUSION_ENGINE_DATA has no directory {name!r}")
        return public_data / name

    return find_directory


@pytest.fixture(scope="session")
def cli():
    """Return a function that runs the installed command and checks its exit status."""

    def run_command(*arguments, status=0, **options):
        program = Path(sys.executable).with_name("fusion-engine")
        command = [program, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert "Traceback" not in result.stderr, result.stderr
        assert result.returncode == status, result.stderr
        return result

    return run_command


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """Return a directory with atlases.csv (5 subjects at ED and ES) and targets.csv (3 single frames)."""
    from dataclasses import replace

    from fusion_engine.jobs.synthetic_data import generate_heart, write_cohort

    def make_frame(seed, phase):
        scan = generate_heart(seed, contraction=phase == "ES")
        return replace(scan, id=f"{seed:03d}_{phase}", subject=f"{seed:03d}", phase=phase)

    directory = tmp_path_factory.mktemp("cohort")
    write_cohort(directory / "atlases.csv", [make_frame(seed, phase) for seed in range(5) for phase in ("ED", "ES")])
    write_cohort(directory / "targets.csv", [make_frame(10, "ED"), make_frame(10, "ES"), make_frame(11, "ED")])
    return directory


@pytest.fixture
def restorable_antspy(monkeypatch):
    """Return ANTsPy, and undo `fe.patch_ants` after the test."""
    ants = pytest.importorskip("ants")
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "ants" and "joint_label_fusion" in vars(module):
            monkeypatch.setattr(module, "joint_label_fusion", module.joint_label_fusion)
    return ants
