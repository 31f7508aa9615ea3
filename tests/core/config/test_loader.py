import os
import subprocess
import sys

import pytest

from agcn_core.config.loader import load_config, parse_config
from agcn_core.errors import AgcnError

TEXT = """\
edges:
  no:
    file: log.csv
    source: {type: user, column: 007}
    target: {type: item, column: 1.0}
    attributes: {on: category}
scenarios:
  feed: &feed {task: u2i, model: m, budget_ms: 20, exclude_seen: false}
  home-page: *feed
  mail: {<<: *feed, budget_ms: 900}
store:
"""


@pytest.fixture
def load_text(tmp_path, monkeypatch):
    def write_and_load(text=TEXT, **environment):
        monkeypatch.setattr(os, "environ", environment)
        (tmp_path / "agcn.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return load_config(tmp_path / "agcn.yaml")

    return write_and_load


def test_load_config_keeps_scalars_as_strings_until_validation(load_text, tmp_path):
    config = load_text()
    edge, feed = config.edges["no"], config.scenarios["feed"]
    assert (edge.source.column, edge.target.column, edge.attributes) == ("007", "1.0", {"on": "category"})
    assert (feed.budget_ms, feed.exclude_seen, config.scenarios["mail"].budget_ms) == (20, False, 900)
    assert config.resolve_path(edge.file) == tmp_path / "log.csv"


def test_load_config_applies_environment_overrides(load_text):
    config = load_text(
        AGCN_STORE__URL="redis://:a#b: c@host",
        AGCN_DEVICE="cpu",
        AGCN_SCENARIOS__HOME_PAGE__BUDGET_MS="7",
        AGCN_SCENARIOS__FEED__CONTEXT="[on]",
        AGCN_SCENARIOS__FEED__TRAINING__EPOCHS="3",
    )
    feed, home = config.scenarios["feed"], config.scenarios["home-page"]
    assert (config.store.url.get_secret_value(), config.device) == ("redis://:a#b: c@host", "cpu")
    assert (home.budget_ms, feed.budget_ms, feed.context, feed.training.epochs) == (7, 20, ("on",), 3)


def test_load_config_ignores_unknown_and_empty_variables(load_text):
    names = [
        "AGCN_PORT",
        "AGCN_",
        "AGCN_STORE__PORT",
        "AGCN_SCENARIOS__GONE__MODEL",
        "AGCN_DEVICE__A",
        "AGCN_STORE_HOST",
    ]
    assert load_text(AGCN_DEVICE="", **dict.fromkeys(names, "tcp://service:80")) == load_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT + "scenarios: {}", 'line 12: the key "scenarios" appears twice'),
        (TEXT.replace("file:", "fiel:"), 'edges.no: unknown key "fiel"; the nearest is "file"'),
        (TEXT + "Device: cpu", 'unknown key "Device"; the nearest is "device"'),
        (TEXT.replace(", column: 007", ""), 'edges.no.source: the key "column" is missing'),
        (TEXT.replace("false", "maybe"), "exclude_seen: should be true, false or a list"),
        (TEXT.replace("900", "soon"), "scenarios.mail.budget_ms: should be a valid number"),
        (TEXT.replace("mail", "a b"), "a name has at most 64"),
        (TEXT.replace("u2i", "u2i, context: [query]"), 'no edge has the attribute "query"'),
        (TEXT + "  url: redis://:secret@host: 1", "line 12"),
        (TEXT + "  uri: redis://:secret@host", 'the nearest is "url"'),
        (TEXT + "  url: [redis://:secret@host]", "store.url"),
        (TEXT + "  {url:redis://:secret@host}", "unknown key"),
        (TEXT + "  redis://:secret@host", "store: should be a section"),
        (TEXT + "device: !!python/name:os.system", "line 12"),
        ("edges: &a {b: *a}", "alias"),
        (b"edges: \xe9", "UTF-8"),
        ("", "must hold sections"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_load_config_reports_one_line_without_password(load_text, text, message):
    with pytest.raises(AgcnError, match=message) as error:
        load_text(text)
    assert "\n" not in str(error.value)
    assert "secret" not in str(error.value)


def test_load_config_error_names_environment_variable(load_text):
    with pytest.raises(AgcnError, match=r"^AGCN_DEVICE: device: should be 'auto', 'cpu' or 'cuda'"):
        load_text(AGCN_DEVICE="gpu")


def test_load_config_suggests_init_for_missing_file(tmp_path):
    with pytest.raises(AgcnError, match="agcn init"):
        load_config(tmp_path / "agcn.yaml")


def test_parse_config_reports_nearest_key(tmp_path):
    with pytest.raises(AgcnError, match='unknown key "edge"; the nearest is "edges"'):
        parse_config({"edge": {}}, tmp_path / "agcn.yaml")


def test_import_loader_does_not_import_duckdb():
    code = "import sys, agcn_core.config.loader; print('duckdb' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
