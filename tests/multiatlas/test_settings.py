import pytest

from fusion_engine.multiatlas.settings import SegmentSettings, resolve_options, write_settings
from fusion_engine.runtime.errors import InputError


def test_settings_round_trip_through_file(tmp_path):
    settings = SegmentSettings().apply_options(
        method="svmaf", patch=(1, 5, 9), features=["brief"], registration="ffd", graph_cut=True
    )
    write_settings(tmp_path / "settings.toml", settings)
    assert 'patch = "9x5x1"' in (tmp_path / "settings.toml").read_text()
    assert SegmentSettings().apply_options(**resolve_options(tmp_path / "settings.toml")) == settings


def test_option_names_match_stored_keys():
    """Options are named after dataclass fields, so renaming a field would break saved settings and libraries."""
    stored_keys = (
        "registration atlas_count refine slicewise schedule match_depth hounsfield "
        "method patch search candidates bandwidth features feature_weights "
        "gamma cost control_spacing alpha beta sharpness background_weight "
        "intensity_prior graph_cut cine"
    )
    assert list(SegmentSettings().to_options()) == stored_keys.split()


def test_arguments_override_settings_file(tmp_path):
    (tmp_path / "s.toml").write_text('Method = "PBAF"\natlas-count = 5\npatch = "3X3"\n')
    options = resolve_options(tmp_path / "s.toml", atlas_count=7, method=None)
    assert options == {"method": "pbaf", "atlas_count": 7, "patch": (1, 3, 3)}


@pytest.mark.parametrize("line", ["metod = 1", "patch = [7, 7, 1]", "graph_cut = 2", "alpha = -1"])
def test_invalid_setting_error_names_file_and_setting(tmp_path, line):
    (tmp_path / "s.toml").write_text(line)
    with pytest.raises(InputError, match=rf"s\.toml: .*{line.split()[0]}"):
        resolve_options(tmp_path / "s.toml")
