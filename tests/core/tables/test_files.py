import pytest

from agcn_core.tables.files import find_matching_files, matches_pattern

FILES = ["clicks.csv", "log/a.csv", "log/b.parquet", "log/dt=1/c.csv", "log [old]/d.csv", "../other/e.csv"]
PATTERNS = ["clicks.csv", "*.csv", "log", "log/", "log/*.csv", "log/**/*.csv", "l?g/*/*", "log [old]", "../other/*.csv"]


@pytest.mark.parametrize("project_name", ["shop", "shop [2024]"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_matches_pattern_predicts_which_files_are_read(tmp_path, project_name, pattern):
    project_directory = tmp_path / project_name
    files = [(project_directory / name).resolve() for name in FILES]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
    predicted = [file for file in files if matches_pattern(file, pattern, project_directory)]
    for file in files:
        file.touch()
    assert predicted == [file for file in files if matches_pattern(file, pattern, project_directory)]
    assert set(predicted) == {file.resolve() for file in find_matching_files(pattern, project_directory)}


def test_matches_pattern_follows_a_matching_link(tmp_path):
    (tmp_path / "data.txt").touch()
    (tmp_path / "link.csv").symlink_to("data.txt")
    assert matches_pattern(tmp_path / "link.csv", "*.csv", tmp_path)
    assert matches_pattern(tmp_path / "data.txt", "*.csv", tmp_path)
