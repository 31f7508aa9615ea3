from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from agcn_core.config.loader import parse_config
from agcn_core.errors import AgcnError
from agcn_core.graph.encoding import MISSING_VALUE, encode_categories, hash_node_ids
from agcn_core.tables.pairs_reader import open_pairs, read_sources
from agcn_core.tables.writer import write_table

CLICK = {
    "file": "log.csv",
    "source": {"type": "user", "column": "u"},
    "target": {"type": "item", "column": "i"},
    "attributes": {"query": "category", "rating": "number"},
}
SCENARIOS = {"feed": {"task": "u2i", "model": "m", "context": ["query"]}, "similar": {"task": "i2i", "model": "m"}}
CONFIG = parse_config({"edges": {"click": CLICK}, "scenarios": SCENARIOS}, Path("agcn.yaml"))
COLUMNS = {
    "Source": ["007", None, "=7"],
    "target": [1, 2, 3],
    "at": ["2024-01-02T00:00:00Z", None, "1704153601"],
    "label": ["yes", None, "0"],
    "case": ["b", None, "a"],
    "query": ["red", "red", None],
    "rating": [5, 4, 3],
    "score": [0.5, None, 0.25],
}


def read_pairs(table, scenario="feed", baseline=None):
    with open_pairs(CONFIG, CONFIG.get_scenario(scenario), table, baseline) as pairs_table:
        return pairs_table


@pytest.fixture
def write_csv(tmp_path):
    def write(text):
        (tmp_path / "pairs.csv").write_text(text)
        return tmp_path / "pairs.csv"

    return write


@pytest.mark.parametrize("input_type", ["csv", "tsv.gz", "parquet", "jsonl", "pyarrow", "pandas", "polars"])
def test_open_pairs_reads_files_and_dataframes_equally(tmp_path, input_type):
    table = pa.table(COLUMNS)
    if input_type == "pandas":
        table = pytest.importorskip(input_type).DataFrame(COLUMNS, index=[5, 3, 9])
    elif input_type == "polars":
        polars = pytest.importorskip(input_type)
        table = polars.DataFrame(COLUMNS, schema_overrides={"case": polars.Categorical})
    elif input_type != "pyarrow":
        path = tmp_path / f"pairs.{input_type}"
        write_table(table, path)
        table = path
    pairs_table = read_pairs(table, baseline="score")
    assert [column.tolist() for column in pairs_table.pairs if column is not None] == [
        hash_node_ids("user", ["007", "=7"]).tolist(),
        hash_node_ids("item", ["1", "3"]).tolist(),
        [1704153600000, 1704153601000],
        # The rating is not in the context.
        [[encode_categories(["red"])[0], MISSING_VALUE], [MISSING_VALUE, MISSING_VALUE]],
        [True, False],
        [0, 1],
        [0.5, 0.25],
    ]
    scored = pairs_table.append_scores(np.array([0.75, 0.125], np.float32))
    write_table(scored, tmp_path / "scored.parquet")
    assert scored.column_names == [*list(COLUMNS)[:-1], "previous_score", "score"]
    assert (scored["Source"].to_pylist(), scored["score"].to_pylist()) == (COLUMNS["Source"], [0.75, None, 0.125])


def test_append_scores_preserves_csv_cells(write_csv, tmp_path):
    pairs_table = read_pairs(write_csv('source,target,note\n17850.0,007,"a, b"\n'), "similar")
    write_table(pairs_table.append_scores([0.5]), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == 'source,target,note,score\n17850.0,007,"a, b",0.5\n'
    assert pairs_table.pairs.source.tolist() == hash_node_ids("item", ["17850"]).tolist()
    assert (pairs_table.pairs.at, pairs_table.pairs.label, pairs_table.pairs.case, pairs_table.pairs.baseline) == (
        None,
    ) * 4


def test_append_scores_aligns_rows_of_large_table():
    indices = np.arange(200_000)
    table = pa.table({"source": indices % 5, "target": indices % 7, "at": indices, "label": indices % 2})
    pairs_table = read_pairs(pa.Table.from_batches(table.to_batches(30_000)))
    assert np.array_equal(pairs_table.append_scores(pairs_table.pairs.at / 1000)["score"], indices)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,target,at\n1,2,01/02/2024\n", "write ISO 8601"),
        ("source,target,at\n1,2,5\n1,2,\n", "row 2: at is empty"),
        ("source,target,label\n1,2,5\n", 'row 1: "5" in label is not 0, 1, true, false, yes or no'),
        ("user,item\n1,2\n", 'no column "source"; it has user, item'),
        ("source,target\n", "no rows"),
        ("source,target\n1,\n", "no usable row"),
    ],
)
def test_open_pairs_rejects_invalid_file(write_csv, text, message):
    with pytest.raises(AgcnError, match=message):
        read_pairs(write_csv(text))


def test_open_pairs_rejects_mixed_type_column():
    with pytest.raises(AgcnError, match="not a dataframe"):
        read_pairs({"source": [1, "a"], "target": [1, 2]})


@pytest.mark.parametrize("text", ["mail,source\na,007\nb,\nc,7\nd,007\n", "customer\n007\n\n7\n007\n"])
def test_read_sources_uses_source_column_or_only_column(write_csv, text):
    assert list(read_sources(write_csv(text))) == [["007", "7", "007"]]


@pytest.mark.parametrize(("text", "message"), [("17\n18\n", "needs a header"), ("a,b\n1,2\n", 'no column "source"')])
def test_read_sources_rejects_ambiguous_column(write_csv, text, message):
    with pytest.raises(AgcnError, match=message):
        list(read_sources(write_csv(text)))


@pytest.mark.parametrize("name", ["globo/valid_i2i", "globo/valid_u2i", "retail/valid_u2i"])
def test_open_pairs_aligns_rows_of_large_file(data, name):
    with open_pairs(CONFIG, CONFIG.scenarios["feed"], data / f"{name}.csv.gz") as pairs_table:
        assert np.array_equal(pairs_table.pairs.target, hash_node_ids("item", pairs_table.table["target"].to_pylist()))
