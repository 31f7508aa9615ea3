import gzip
import json
import os
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from agcn_core.config.base import MAX_TEXT_LENGTH
from agcn_core.config.loader import parse_config
from agcn_core.errors import AgcnError
from agcn_core.graph.content import encode_values, parse_tags
from agcn_core.graph.encoding import MISSING_VALUE, hash_node_ids
from agcn_core.graph.schema import Schema
from agcn_core.tables import row_batches
from agcn_core.tables.graph_reader import read_edges, read_graph, read_nodes
from agcn_core.tables.writer import write_table
from agcn_core.time_parsing import parse_time
from agcn_core.timestamps import NO_TIMESTAMP

ENDPOINTS = {"source": {"type": "user", "column": "user_id"}, "target": {"type": "item", "column": "item"}}
ALL_COLUMNS = {"time": "at", "attributes": {"price": "number", "shop": "category"}}
CLEAN_CSV = 'user_id,item,at,price,shop\n17850,007,2024-01-02 08:26:00,2.5,"a, b"\n12,7,2024-01-13 14:05:00,1234.5,é\n'
TIMES_TEMPLATE = 'user_id,item,at,price,shop\n17850,007,{},2.5,"a, b"\n12,7,{},1234.5,é\n'
FORMATS = ["csv", "tsv", "csv.gz", "parquet", "jsonl", "jsonl.gz"]


@pytest.fixture
def write_log(tmp_path):
    """A function that writes `content` to an edge file, and returns a configuration that reads it."""

    def configure(content, file="log.csv", nodes=None, **settings):
        if isinstance(content, dict):
            write_table(pa.table(content), tmp_path / file)
        elif content is not None:
            (tmp_path / file).write_bytes(content.encode() if isinstance(content, str) else content)
        data = {"edges": {"click": {"file": file, **ENDPOINTS, **settings}}, "nodes": nodes or {}}
        return parse_config(data, tmp_path / "agcn.yaml")

    return configure


def read_edge_rows(config, until=None):
    return [
        row
        for batch in read_edges(config, until)
        for row in zip(
            batch.source_ids.to_pylist(), batch.target_ids.to_pylist(), batch.time, batch.values.tolist(), strict=True
        )
    ]


def read_user_ids(config, until=None):
    return [row[0] for row in read_edge_rows(config, until)]


def test_read_edges_encodes_values_like_json_events(write_log):
    config = write_log(CLEAN_CSV, **ALL_COLUMNS)
    attributes = Schema.from_config(config).edge_attributes
    first = encode_values(attributes, {"price": 2.5, "shop": "a, b"}, "").tolist()
    second = encode_values(attributes, {"price": 1234.5, "shop": "é"}, "").tolist()
    assert read_edge_rows(config) == [("17850", "007", 1704183960000, first), ("12", "7", 1705154700000, second)]
    assert next(read_edges(config)).labels == {}
    assert next(read_edges(config, labels=True)).labels == {first[1]: "a, b", second[1]: "é"}


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("\ufeff" + CLEAN_CSV.replace("\n", "\r\n"), {}),
        (CLEAN_CSV.replace(",", "|").replace("| b", ", b"), {}),
        (CLEAN_CSV.replace(",", ";").replace("; b", ", b").replace("2.5", "2,5").replace("1234.5", "1.234,5"), {}),
        (CLEAN_CSV.replace("1234.5", '"1,234.5"'), {}),
        (CLEAN_CSV.replace("user_id,item", " User ID ,ITEM"), {}),
        (CLEAN_CSV.replace("\n12", "\n\n,,,,\n12") + "\n\n", {}),
        ('Sales by item,,,,\n\n"exported\ntoday"\n' + CLEAN_CSV, {}),
        (CLEAN_CSV.replace("\n12,7,", "\nuser_id,item,at,price,shop\n12,7,"), {"where": "price > 0"}),
        (CLEAN_CSV.replace("17850", "17850.0").replace("\n12,7,", "\n12.0, 7 , "), {}),
        (CLEAN_CSV.replace("\n", "\r\n", 1).replace("\n12", "\n   \n12"), {}),
        (CLEAN_CSV.replace('"', "'"), {"quote": "'"}),
        (CLEAN_CSV.encode("cp1252"), {"encoding": "cp1252"}),
        (TIMES_TEMPLATE.format("1704183960000000", "1705154700000000000"), {}),
        (TIMES_TEMPLATE.format("2024-01-02 17:26:00 Asia/Tokyo", "2024-01-13 14:05:00.000000 UTC"), {}),
        (CLEAN_CSV.encode("utf-16"), {"encoding": "utf-16"}),
        (CLEAN_CSV.encode("latin-1"), {"encoding": "latin-1"}),
        (CLEAN_CSV.partition("\n")[2], {"columns": ["user_id", "item", "at", "price", "shop"]}),
        (CLEAN_CSV, {"columns": ["user_id", "item", "at", "price", "shop"]}),
        (CLEAN_CSV.replace(",", "::").replace(":: b", ", b"), {"separator": "::"}),
        (TIMES_TEMPLATE.format("02/01/2024 08:26", "13/01/2024 14:05"), {}),
        (TIMES_TEMPLATE.format("1/2/24 8:26 AM", "1/13/24 2:05 PM"), {}),
        (TIMES_TEMPLATE.format("02.01.2024 08:26:00", "13.01.2024 14:05:00"), {}),
        (TIMES_TEMPLATE.format('"Jan 2, 2024 8:26 AM"', "13-Jan-2024 14:05"), {}),
        (TIMES_TEMPLATE.format("2024/01/02 08:26:00", "2024-01-13 16:05:00 +0200"), {}),
        (TIMES_TEMPLATE.format("2024-01-02 09:26:00 CET", "2024-01-13 14:05:00"), {}),
        (TIMES_TEMPLATE.format(" 2024-01-02T08:26:00Z", "13 Jan 24 2:05pm"), {}),
        (CLEAN_CSV.replace(",", "\t").replace("\t b", ", b"), {"separator": r"\t"}),
        (TIMES_TEMPLATE.format("20240102082600", "1705154700"), {}),
        (TIMES_TEMPLATE.format("1704183960000000", "1705154700000000"), {"time_format": "microseconds"}),
        (TIMES_TEMPLATE.format("45293.351389", "45304.586806"), {"time_format": "spreadsheet"}),
        (TIMES_TEMPLATE.format("08h26 2 1 2024", "14h05 13 1 2024"), {"time_format": "%Hh%M %d %m %Y"}),
    ],
)
def test_read_edges_gives_same_edges_for_format_variants(write_log, content, settings):
    assert read_edge_rows(write_log(content, **ALL_COLUMNS, **settings)) == read_edge_rows(
        write_log(CLEAN_CSV, **ALL_COLUMNS)
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TIMES_TEMPLATE.format("02/01/2024", "03/01/2024"), "02/01/2024.* set time_format to day-first or month-first"),
        (TIMES_TEMPLATE.format("13/01/2024", "01/13/2024"), "day or the month first"),
        (TIMES_TEMPLATE.format("24-01-02", "24-01-13"), "time_format"),
        (TIMES_TEMPLATE.format("2024-02-30", "2024-02-30T00:00+01:00"), "row 1: .* not a time"),
        (TIMES_TEMPLATE.format("45293", "45304"), "set time_format to spreadsheet or seconds"),
        (TIMES_TEMPLATE.format("2024-01-02", "yesterday"), 'row 2: "yesterday" in at is not a time'),
        (TIMES_TEMPLATE.format("2024-01-02", "64"), 'row 2: "64" in at is not a time like the others'),
        (TIMES_TEMPLATE.format("0", "1705154700"), 'row 1: "0" in at is not a time like the others'),
        (TIMES_TEMPLATE.format("2024-07-01 10:00:00 BST", "2024-01-02"), 'row 1: .*"BST" is ambiguous'),
        (TIMES_TEMPLATE.format("2024-01-02", "13 Jan 2024 10:00 IST"), 'row 2: .*"IST" is ambiguous'),
        (CLEAN_CSV.replace("007", '"[""a"", ""b""]"'), "row 1: item holds a list or an object"),
        (CLEAN_CSV.replace("2.5", "2").replace("1234.5", '"1,234"'), '"1,234" in price.* set decimal'),
        ("user_id\titem\tat\tprice\tshop\n1\t2\t5\t1.200\ta\n", '"1.200" in price.* set decimal'),
        (CLEAN_CSV.replace("2.5", "$2.5"), r'row 1: "\$2.5" in price is not a number'),
        (CLEAN_CSV.replace("17850", "1.23457E+18"), "row 1: user_id was saved as a rounded number"),
        (CLEAN_CSV.replace("17850", "x" * (MAX_TEXT_LENGTH + 1)), "row 1: user_id is longer than the limit"),
        (CLEAN_CSV.replace("é", "x" * (MAX_TEXT_LENGTH + 1)), "row 2: shop is longer than the limit"),
        (CLEAN_CSV.replace("user_id", "who"), 'log.csv has no column "user_id"; it has who, item, at, price, shop'),
        (CLEAN_CSV.replace("shop", "item"), 'has 2 columns called "item"'),
        (CLEAN_CSV.partition("\n")[2], "If it has no header, set columns"),
        (CLEAN_CSV + "1,2,2024-01-02\n", "line 4 has fewer than 5 cells"),
        (CLEAN_CSV + "1,2,2024-01-02,1,a,b\n", "line 4 has more than 5 cells"),
        (CLEAN_CSV + '1,2,2024-01-02,1,"a\n1,2,2024-01-02,1,a\n', "line 4: .*quote"),
        (CLEAN_CSV.encode("latin-1"), "set encoding"),
        ((CLEAN_CSV + "1,2,2024-01-02,1,a\n" * 2000).encode() + b"1,2,2024-01-02,1,\xe9\n", "set encoding"),
        ("user_id,item,at,price,shop\n", "no usable row"),
        ("user_id,item,at,price,shop\n,1,2024-01-02,1,a\n", "no usable row: 1 have no user_id"),
        ("", "is empty"),
        (None, "There is no file"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_read_edges_rejects_invalid_file_in_one_line(write_log, content, message):
    with pytest.raises(AgcnError, match=message) as error_info:
        read_edge_rows(write_log(content, **ALL_COLUMNS))
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize("suffix", FORMATS)
def test_read_edges_rejects_truncated_file(write_log, tmp_path, suffix):
    ids = [f"{number:05}" for number in range(50_000)]
    config = write_log({"user_id": ids, "item": ids}, f"log.{suffix}")
    file = tmp_path / f"log.{suffix}"
    file.write_bytes(file.read_bytes()[:-8] if suffix in ("csv", "tsv") else file.read_bytes()[:-5000])
    with pytest.raises(AgcnError, match="log"):
        read_edge_rows(config)


def test_time_format_with_four_digit_year_rejects_two_digits(write_log):
    with pytest.raises(AgcnError, match="not a time"):
        read_edge_rows(write_log("user_id,item,at\n1,2,1/2/24\n", time="at", time_format="%d/%m/%Y"))


def test_format_settings_resolve_ambiguous_values(write_log):
    content = 'user_id,item,at,price,shop\n1,2,02/01/2024,"1,234",a\n'
    for order, mark, time, price in [("day", "comma", "2024-01-02", 1.234), ("month", "point", "2024-02-01", 1234)]:
        (batch,) = read_edges(write_log(content, **ALL_COLUMNS, time_format=f"{order}-first", decimal=mark))
        assert (batch.time[0], batch.values[0].view(np.float32)[0]) == (parse_time(time), np.float32(price))


@pytest.mark.parametrize("suffix", FORMATS)
def test_read_edges_keeps_ids_as_text_in_every_format(write_log, suffix):
    ids = ["007", "7", "NA", "a/b;c", "{x}", "🙂", "9223372036854775809", "#1", 'a"b', "it's", "1.10", "1e3", "a\nb"]
    date_like_ids = ["2024-1-2"] * len(ids)
    (batch,) = read_edges(write_log({"user_id": ids, "item": date_like_ids}, f"log.{suffix}"))
    assert (batch.source_ids.to_pylist(), batch.target_ids.to_pylist()) == (ids, date_like_ids)
    assert batch.source.tolist() == hash_node_ids("user", ids).tolist()


@pytest.mark.parametrize("ids", [[2**63 + 1, 7], [2**63 - 1, -7], [2**63 + 1, -7], [2**63 - 1, "a"]])
def test_read_edges_keeps_all_digits_of_json_integers(write_log, ids):
    content = "".join(json.dumps({"user_id": value, "item": 1}) + "\n" for value in ids)
    assert read_user_ids(write_log(content, "log.jsonl")) == [str(value) for value in ids]


def test_read_edges_converts_exact_float_ids_and_rejects_rounded(write_log):
    assert read_user_ids(write_log({"user_id": [17850.0, np.nan, None], "item": [1, 2, 3]}, "log.parquet")) == ["17850"]
    assert read_user_ids(write_log({"user_id": [Decimal("9223372036854775809.00")], "item": [1]}, "log.parquet")) == [
        str(2**63 + 1)
    ]
    with pytest.raises(AgcnError, match="rounded number"):
        read_user_ids(write_log({"user_id": [2.0**60], "item": [1]}, "log.parquet"))


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_read_edges_hashes_categories_like_json_events(write_log, suffix):
    values = {"a": [True, False, None], "b": [4.0, 4.5, None], "c": [2**62 + 1, -3, None], "d": ["NA", "", None]}
    config = write_log(
        {"user_id": [1] * 3, "item": [1] * 3, **values}, f"l.{suffix}", attributes=dict.fromkeys(values, "category")
    )
    attributes = Schema.from_config(config).edge_attributes
    expected_codes = [
        encode_values(attributes, {name: values[name][row] for name in values}, "").tolist() for row in range(3)
    ]
    assert [row[3] for row in read_edge_rows(config)] == expected_codes
    assert expected_codes[2] == [MISSING_VALUE] * 4


def test_read_edges_parses_times_like_parse_time(write_log):
    rng = np.random.default_rng(0)
    texts = ["20240102", "2024-01-02", "20240102T030405Z", "0", "-5", "1.7e9", "2e8", "20240102030405"]
    for micros, quarters in zip(rng.integers(-(10**15), 4 * 10**15, 100), rng.integers(-48, 56, 100), strict=True):
        utc_time = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=int(micros))
        local_time = utc_time.astimezone(timezone(timedelta(minutes=15 * int(quarters))))
        texts += [
            local_time.isoformat(),
            local_time.isoformat(" ", "minutes"),
            f"{utc_time:%Y-%m-%dT%H:%M:%S}.999999999Z",
        ]
        texts += [str(utc_time.replace(tzinfo=None)), str(micros // 1000), str(micros / 10**6)]
        texts += [str(10**15 + abs(micros)), str(10**18 + 999 * abs(micros))]
    config = write_log({"user_id": texts, "item": texts, "at": texts}, time="at")
    assert [(text, time) for text, _, time, _ in read_edge_rows(config) if time != parse_time(text)] == []


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("arrow_type", [pa.timestamp("ms", "Asia/Tokyo"), pa.timestamp("ns")])
def test_read_edges_round_trips_written_timestamps(write_log, suffix, arrow_type):
    times = [-1, 5, 1704183960123]
    at = pa.array(times, pa.timestamp("ms")).cast(arrow_type)
    config = write_log({"user_id": times, "item": times, "at": at}, f"log.{suffix}", time="at")
    assert [row[2] for row in read_edge_rows(config)] == times


@pytest.mark.parametrize(
    ("where", "expected_users"),
    [
        ("Quantity > 0", "ac"),
        ("quantity = 0", ""),
        ('Quantity > "unit price"', "ac"),
        ("InvoiceNo NOT LIKE 'C%'", "ac"),
        ("code NOT LIKE 'C%' AND Quantity < 1 -- digits only", "bc"),
        ("code = '007'", "a"),
        ("code IN ('POST', '7')", "b"),
        ("code = 9223372036854775809", "c"),
        ("\"at\" >= '2024-01-13'", "bc"),
        ("\"at\" < DATE '2024-01-13'", "a"),
        ("month(shipped) = 2 AND shipped > '2024-02-03'", "c"),
        ("NOT gift", "b"),
    ],
)
def test_where_infers_types_of_csv_columns(write_log, where, expected_users):
    content = (
        "user_id,item,at,Quantity,Unit Price,InvoiceNo,code,shipped,gift\n"
        "a,1,1704183960,10,9,536365,007,13/01/2024,yes\n"
        "b,1,1705154700,-1,9,C536379,7,02/02/2024,no\n"
        "c,1,1705154701,0.4,0.25,536366,9223372036854775809,04/02/2024,\n"
        "z,1,1704183960,,,,,,\n"
    )
    assert (
        "".join(read_user_ids(write_log(content, time="at", where=f"user_id = 'z' OR {where}"))) == expected_users + "z"
    )


@pytest.mark.parametrize(
    ("where", "message"),
    [("cost > 0", 'no column "cost"'), ("price >", "where"), ("shop > 0", 'number in shop, which holds "a, b"')],
)
def test_invalid_where_reports_cause(write_log, where, message):
    with pytest.raises(AgcnError, match=message):
        read_edge_rows(write_log(CLEAN_CSV, where=where))


def test_read_edges_counts_skipped_rows_without_validating_them(write_log, caplog):
    content = "user_id,item,at,n\n1,1,5,1\n,1,junk,1\n1, ,5,1\n1,1,NULL,1\n1,1,junk,0\n"
    assert read_user_ids(write_log(content, time="at", where="n > 0")) == ["1"]
    assert caplog.messages == [
        "log.csv: skipped 4 of 5 rows: 1 fail the where condition, 1 have no user_id, 1 have no item, 1 have no at."
    ]


def test_read_edges_keeps_null_like_id_with_warning(write_log, caplog):
    assert read_user_ids(write_log("user_id,item\nNULL,1\n")) == ["NULL"]
    assert '"NULL" in user_id is taken for an id' in caplog.text


def test_until_is_exclusive_and_keeps_untimed_edges(write_log):
    assert read_user_ids(write_log(CLEAN_CSV, time="at"), 1705154700000) == ["17850"]
    assert read_user_ids(write_log(CLEAN_CSV, time="at"), 0) == []
    assert [row[2] for row in read_edge_rows(write_log(CLEAN_CSV), 0)] == [NO_TIMESTAMP] * 2


def test_read_edges_preserves_file_order_across_batches(write_log, tmp_path, monkeypatch):
    monkeypatch.setattr(row_batches, "BATCH_ROWS", 50_000)
    order = np.arange(300_000)
    table = pa.table({"user_id": order % 9, "item": order % 7, "at": order, "event": order})
    pq.write_table(table, tmp_path / "log.parquet", row_group_size=20_000)
    batches = list(
        read_edges(write_log(None, "log.parquet", time="at", id="event", where="item IN (0,1,2,3,4,5,6,7,8)"))
    )
    assert max(len(batch.time) for batch in batches) < 70_000
    assert np.array_equal(np.concatenate([batch.time for batch in batches]), order * 1000)
    assert batches[-1].event_ids[-1].as_py() == "299999"


def test_glob_reads_each_file_by_its_own_header(write_log, tmp_path):
    (tmp_path / "day2.csv.gz").write_bytes(gzip.compress(b"item;user_id\n1;b\n"))
    (tmp_path / "day1.csv").write_text("user_id,item\na,1\n")
    (tmp_path / "day3.csv").write_text("user_id,item\n")
    assert read_user_ids(write_log(None, "day*")) == ["a", "b"]
    assert read_user_ids(write_log("user_id,item\nc,1\n", "day[1].csv")) == ["c"]


def test_read_graph_includes_node_versions(write_log, tmp_path):
    (tmp_path / "items.csv").write_text("id,from,gone,cost\n7,20,yes,2\n7,10,,1\n8,30,0,\n")
    items = {"file": "items.csv", "column": "id", "time": "from", "hidden": "gone", "attributes": {"cost": "number"}}
    config = write_log(CLEAN_CSV, nodes={"item": items})
    (batch,) = read_nodes(config, until=30_000)
    assert (batch.ids.to_pylist(), batch.versions.hidden.tolist()) == (["7", "7"], [True, False])
    graph = read_graph(config)
    (node,) = graph.nodes[graph.nodes["key"] == hash_node_ids("item", ["7"])]
    assert (len(graph.nodes), node["hidden"], node["end"] - node["start"]) == (5, True, 1)
    assert graph.version_values[node["version_start"] : node["version_end"], 0].view(np.float32).tolist() == [1, 2]


@pytest.mark.skipif("AGCN_DATA" not in os.environ, reason="needs the public data sets")
def test_read_edges_reads_unmodified_retail_data(write_log):
    file = str(Path(os.environ["AGCN_DATA"]).absolute() / "retail/sales.csv.gz")
    endpoints = {"source": {"type": "user", "column": "CustomerID"}, "target": {"type": "item", "column": "StockCode"}}
    assert sum(len(batch.time) for batch in read_edges(write_log(None, file, **endpoints))) == 541_909 - 135_080


GENRES = [["Comedy", "Sci-Fi"], ["Children's"], [], None]


def read_genres(write_log, tmp_path, file, content, attribute_type="tags", **settings):
    if isinstance(content, str):
        (tmp_path / file).write_text(content)
    else:
        write_table(pa.table({"item": [1, 2, 3, 4], "genres": content}), tmp_path / file)
    nodes = {"item": {"file": file, "column": "item", "attributes": {"genres": attribute_type}, **settings}}
    [batch] = read_nodes(write_log(CLEAN_CSV, nodes=nodes))
    return [parse_tags(text) for text in batch.versions.texts.ravel()]


@pytest.mark.parametrize(
    ("file", "content", "settings"),
    [
        *((f"items.{suffix}", GENRES, {}) for suffix in ("parquet", "jsonl", "csv")),
        ("items.csv", "item,genres\n1,Comedy | Sci-Fi\n2,Children's\n3,|\n4,\n", {}),
        ("items.csv", 'item,genres\n1,"Comedy, Sci-Fi"\n2,Children\'s\n3,\n4,\n', {"tag_separator": ","}),
        ("items.csv", """item,genres\n1,"['Comedy', 'Sci-Fi']"\n2,"[""Children's""]"\n3,[]\n4,\n""", {}),
    ],
)
def test_read_nodes_gives_the_same_tags_in_every_spelling(write_log, tmp_path, file, content, settings):
    assert read_genres(write_log, tmp_path, file, content, **settings) == [tags or [] for tags in GENRES]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
def test_read_nodes_rejects_a_list_as_a_category(write_log, tmp_path, suffix):
    with pytest.raises(AgcnError, match=r"genres holds a list.*declare the attribute as tags"):
        read_genres(write_log, tmp_path, f"items.{suffix}", GENRES, "category")
