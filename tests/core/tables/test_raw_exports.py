"""Reading exports as analytics tools, Spark and spreadsheets write them."""

import gzip
import json
import logging
import random
from datetime import datetime
from unittest.mock import Mock

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from agcn_core.config.loader import parse_config
from agcn_core.errors import AgcnError
from agcn_core.graph.content import parse_tags
from agcn_core.tables import table_reader
from agcn_core.tables.graph_reader import read_edges, read_nodes

CSV = "user,item\nu1,a\nu2,b\n"
PAIRS = [("u1", "a"), ("u2", "b")]
NOON = 1_704_888_000_000  # 2024-01-10T12:00:00Z.


def build_edge_table(file, user="user", item="item", **settings):
    endpoints = {"source": {"type": "user", "column": user}, "target": {"type": "item", "column": item}}
    return {"file": file, **endpoints, **settings}


@pytest.fixture
def write_file(tmp_path):
    """A function that writes text, bytes, or a list of records as Parquet or JSON Lines."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list) and path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(content), path)
        elif isinstance(content, list):
            path.write_text("".join(f"{json.dumps(record)}\n" for record in content))
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


@pytest.fixture
def read_rows(tmp_path):
    """A function that reads an edge table as tuples: the ids, the time if it has one, and the categories."""

    def read(file, **settings):
        config = parse_config({"edges": {"click": build_edge_table(file, **settings)}}, tmp_path / "agcn.yaml")
        rows = []
        for batch in read_edges(config, labels=True):
            columns = [batch.source_ids.to_pylist(), batch.target_ids.to_pylist()]
            columns += [batch.time.tolist()] * ("time" in settings)
            columns += [[*map(batch.labels.get, codes)] for codes in batch.values.T.tolist()]
            rows += zip(*columns, strict=True)
        return rows

    return read


@pytest.mark.parametrize("file", ["log.jsonl", "log.parquet"])
def test_path_reads_nested_keys(write_file, read_rows, file):
    records = [
        {"context": {"user": {"id": 7}, "at": "2024-01-10T12:00:00Z"}, "properties": {"sku": "007", "price": 5.0}},
        {"context": {"user": {"id": 8}, "at": "2024-01-10T12:00:01Z"}, "properties": {"sku": "é", "price": 20.5}},
        {"context": {"user": {"id": 9}, "at": "2024-01-10T12:00:02Z"}, "properties": {"sku": "c", "price": 1.0}},
        {"context": {"user": {"id": 9}, "at": "2024-01-10T12:00:03Z"}, "properties": None},
    ]
    settings = {"user": "context.user.id", "item": "properties.sku", "time": "context.at"}
    rows = read_rows(write_file(file, records), where="properties.price >= 5", **settings)
    assert rows == [("7", "007", NOON), ("8", "é", NOON + 1000)]


def test_path_reads_json_text_and_lists_the_keys_of_a_misspelt_one(write_file, read_rows):
    file = write_file("log.csv", 'user,data\nu1,"{""sku"": ""a"", ""n"": 1}"\nu2,"{""sku"": ""b""}"\nu3,\n')
    assert read_rows(file, item="data.sku") == PAIRS
    with pytest.raises(AgcnError, match=r'no column "data\.skew"; it has data\.n, data\.sku'):
        read_rows(file, item="data.skew")


def test_headerless_tsv_is_not_split_on_the_commas_of_its_json(write_file, read_rows):
    contexts = {"schema": "s", "data": [{"data": {"page": 1, "title": '3" pipe'}}, {"data": {"sku": "a", "count": 2}}]}
    file = write_file("log.tsv", f"u1\t\t{json.dumps(contexts)}\n")
    assert read_rows(file, columns=["user", "ip", "contexts"], item="contexts.data.data.sku") == [("u1", "a")]


@pytest.mark.parametrize("file", ["log.jsonl", "log.parquet"])
def test_path_through_list_gives_an_edge_for_each_element(write_file, read_rows, file):
    records = [
        {"user": "u1", "items": [{"id": "a", "size": "S"}, {"id": "b", "size": None}], "skus": ["x", "y"]},
        {"user": "u2", "items": [], "skus": None},
        {"user": "u3", "items": [{"id": "c", "size": "L"}], "skus": ["z"]},
    ]
    rows = read_rows(write_file(file, records), item="items.id", attributes={"items.size": "category"})
    assert rows == [("u1", "a", "S"), ("u1", "b", None), ("u3", "c", "L")]
    assert read_rows(file, item="skus.*") == [("u1", "x"), ("u1", "y"), ("u3", "z")]


def test_error_in_list_element_names_the_row_of_the_file(write_file, read_rows):
    records = [
        {"user": "u1", "at": "2024-01-10", "items": ["a", "b", "c"]},
        {"user": "u2", "at": "soon", "items": ["d"]},
    ]
    with pytest.raises(AgcnError, match='row 2: "soon"'):
        read_rows(write_file("log.jsonl", records), item="items.*", time="at")


@pytest.mark.parametrize("file", ["log.jsonl", "log.parquet"])
def test_path_reads_ga4_key_value_lists(write_file, read_rows, file):
    def build_parameter(key, text=None, number=None):
        return {"key": key, "value": {"string_value": text, "int_value": number}}

    parameters = [
        [build_parameter("session", number=11), build_parameter("sku", "a")],
        [build_parameter("sku", "b")],
    ]
    records = [{"user": f"u{index}", "event_params": entries} for index, entries in enumerate(parameters, 1)]
    settings = {"item": "event_params.sku", "attributes": {"event_params.session": "category"}}
    assert read_rows(write_file(file, records), **settings) == [("u1", "a", "11"), ("u2", "b", None)]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("log.jsonl", [{"user": "u1", "item": ["a", "b"]}]),
        ("log.jsonl", [{"user": "u1", "item": "a"}, {"user": "u1", "item": [{"id": "b"}]}]),
        ("log.jsonl", [{"user": "u1", "item": "a"}, {"user": "u1", "item": [7]}]),
        ("log.parquet", [{"user": "u1", "item": [1]}]),
        ("log.csv", "user,item\nu1,\"['a', 'b']\"\n"),
    ],
)
def test_list_is_refused_as_id(write_file, read_rows, file, content):
    with pytest.raises(AgcnError, match=r"item holds a list.*item\.\*"):
        read_rows(write_file(file, content))


def test_nested_id_saved_as_a_float_is_refused(write_file, read_rows):
    file = write_file("log.jsonl", [{"user": "u1", "data": {"id": 10**22 + 1, "float": 1.7048880000001e18}}])
    assert read_rows(file, item="data.id", time="data.float") == [("u1", str(10**22 + 1), NOON)]
    with pytest.raises(AgcnError, match="saved as a rounded number"):
        read_rows(file, item="data.float")


def test_json_keys_may_be_empty_or_differ_only_in_case(write_file, read_rows):
    records = [{"": 0, "user": "u1", "item": "a", "Item": "x"}, {"user": "u2", "ITEM": "y", "item": "b"}]
    assert read_rows(write_file("log.jsonl", records)) == PAIRS


def test_binary_ids_are_decoded_as_utf8(write_file, read_rows):
    file = write_file("log.parquet", [{"user": "renée".encode(), "item": b"it's", "data": {"sku": "€\\".encode()}}])
    assert read_rows(file) == [("renée", "it's")]
    assert read_rows(write_file("flat.parquet", [{"user": "renée".encode(), "item": b"it's"}])) == [("renée", "it's")]
    assert read_rows(file, item="data.sku") == [("renée", "€\\")]
    with pytest.raises(AgcnError, match="item holds bytes that are not UTF-8"):
        read_rows(write_file("log.parquet", [{"user": b"u1", "item": b"\xff\xfe"}]))


def test_stray_quotes_in_tsv_stay_in_their_cells(write_file, read_rows):
    file = write_file("log.tsv", 'user\titem\tquery\nu1\ta\t"oak\nu2\tb\tpine\nu3\tc\tpipe 3"\n')
    rows = read_rows(file, attributes={"query": "category"})
    assert rows == [("u1", "a", '"oak'), ("u2", "b", "pine"), ("u3", "c", 'pipe 3"')]


@pytest.mark.parametrize(
    ("time", "message"),
    [
        ("12", 'row 2: "12" in at is not a time'),
        ("123456789", 'row 2: "123456789" in at is not a time'),
        ("2024-01-10 12:00:00 IST", 'row 2: .* the zone "IST" is ambiguous'),
        ("2024-01-10 12:00:00 CST", 'row 2: .* the zone "CST" is ambiguous'),
    ],
)
def test_stray_number_and_ambiguous_zone_are_refused_as_times(write_file, read_rows, time, message):
    with pytest.raises(AgcnError, match=message):
        read_rows(
            write_file("log.csv", f"user,item,at\nu1,a,2024-01-10 12:00:00\nu2,b,{time}\nu3,c,2024-01-11\n"), time="at"
        )


@pytest.mark.parametrize(
    ("ids", "expected_ids"),
    [(["3.0", "40.0"], ["3", "40"]), (["3.0", "3", "3.5", "3.50"], ["3.0", "3", "3.5", "3.50"])],
)
def test_zero_fraction_is_removed_only_if_every_id_has_it(write_file, read_rows, ids, expected_ids):
    file = write_file("log.csv", "user,item\n" + "".join(f"{user},a\n" for user in ids))
    assert [user for user, _ in read_rows(file)] == expected_ids


def test_zstd_is_decompressed(write_file, read_rows):
    assert read_rows(write_file("log.csv.zst", pa.compress(CSV.encode(), "zstd", asbytes=True))) == PAIRS


@pytest.mark.parametrize(("file", "text"), [("log.csv.gz", CSV), ("log.jsonl.gz", '{"user": "u1", "item": "a"}\n')])
def test_damaged_gzip_is_refused(write_file, read_rows, file, text):
    stored = gzip.compress(text.encode(), compresslevel=0)
    for content in (stored.replace(b"u1", b"u9"), stored[:-8]):
        with pytest.raises(AgcnError, match="compressed data is damaged"):
            read_rows(write_file(file, content))


def test_workbook_is_read_from_the_sheet_that_has_the_columns(tmp_path, read_rows):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("January")
    noon = datetime(2024, 1, 10, 12)  # noqa: DTZ001
    for row in (["Sales"], [], ["user", "item", "at"], [17, "007", noon], [18.0, 'a, "b"\nc', noon.date()]):
        sheet.append(row)
    workbook.save(tmp_path / "log.xlsx")
    expected_rows = [("17", "007", NOON), ("18", 'a, "b"\nc', NOON - 12 * 3_600_000)]
    assert read_rows("log.xlsx", time="at") == expected_rows
    workbook.copy_worksheet(sheet).title = "February"
    workbook.save(tmp_path / "log.xlsx")
    with pytest.raises(AgcnError, match="several sheets with these columns: January, February"):
        read_rows("log.xlsx", time="at")
    assert read_rows("log.xlsx", time="at", sheet="February") == expected_rows


def test_decimal_comma_does_not_change_numeric_cells(tmp_path, read_rows):
    workbook = openpyxl.Workbook()
    for row in (["user", "item", "price"], ["u1", "a", 1.125], ["u2", "b", "1,5"], ["u3", "c", "1.125"]):
        workbook.active.append(row)
    workbook.save(tmp_path / "log.xlsx")
    assert read_rows("log.xlsx", decimal="comma", where="price < 2") == PAIRS


def test_partitioned_directory_gives_its_keys_as_columns(write_file, read_rows):
    write_file("log/dt=2024-01-10/shop=a%2Fb/part-0.snappy.parquet", [{"user": "u1", "item": "a"}])
    write_file("log/dt=2024-01-11/shop=__HIVE_DEFAULT_PARTITION__/part-0.parquet", [{"user": "u2", "item": "b"}])
    write_file("log/dt=2024-01-11/shop=c/part-1.parquet", b"")
    write_file("log/_temporary/0/part-2.parquet", [{"user": "u3", "item": "c"}])
    write_file("log/_SUCCESS", '{"committer": "magic"}')
    write_file("log/._SUCCESS.crc", b"crc\0")
    rows = read_rows("log", time="dt", attributes={"shop": "category"})
    assert rows == [("u1", "a", NOON - 12 * 3_600_000, "a/b"), ("u2", "b", NOON + 12 * 3_600_000, None)]


def test_key_may_be_absent_in_some_files_but_not_in_all(write_file, read_rows):
    write_file("log/0.jsonl", [{"user": "u1", "data": {"sku": "a", "ad": "x"}}])
    write_file("log/1.jsonl", [{"user": "u2", "data": {"sku": "b"}}])
    write_file("log/2.jsonl", [{"user": "u3"}])
    write_file("log/3.jsonl", "\n")
    rows = read_rows("log/*.jsonl", item="data.sku", attributes={"data.ad": "category"})
    assert rows == [("u1", "a", "x"), ("u2", "b", None)]
    with pytest.raises(AgcnError, match=r'no column "data\.add"'):
        read_rows("log/*.jsonl", item="data.sku", attributes={"data.add": "category"})


def test_where_accepts_a_window_function(write_file, read_rows):
    file = write_file("log.csv", "user,item,cart,state\nu1,a,9,paid\nu2,b,5,void\nu1,c,9,\nu2,d,5,\nu3,e,1,paid\n")
    rows = read_rows(file, where="max(state) OVER (PARTITION BY cart) = 'paid'")
    assert rows == [("u1", "a"), ("u1", "c"), ("u3", "e")]


def test_rows_of_another_edge_type_are_not_reported_as_skipped(tmp_path, write_file, caplog):
    file = write_file("log.csv", "user,item,event\nu1,a,click\nu1,a,buy\nu2,b,click\nu2,b,scroll\n")
    edges = {name: build_edge_table(file, where=f"event = '{name}'") for name in ("buy", "click")}
    with caplog.at_level(logging.INFO, "agcn"):
        batches = list(read_edges(parse_config({"edges": edges}, tmp_path / "agcn.yaml")))
    assert [len(batch.time) for batch in batches] == [1, 2]
    assert caplog.messages == ["log.csv (buy): skipped 1 of 2 rows: 1 fail the where condition."]


def list_edges(config):
    batches = list(read_edges(config))
    return {
        name: [
            row
            for batch in batches
            if batch.edge_type == index
            for row in zip(batch.source_ids.to_pylist(), batch.target_ids.to_pylist(), strict=True)
        ]
        for index, name in enumerate(sorted(config.edges))
    }


def test_edge_types_that_share_files_read_them_once_and_get_their_own_rows(tmp_path, write_file, monkeypatch):
    rng = random.Random(0)
    for part in range(3):
        rows = [
            f"u{rng.randrange(4)},i{rng.randrange(4)},e{rng.randrange(3)},{rng.choice(['7', '007', '12', ''])}\n"
            for _ in range(40)
        ]
        write_file(f"log/{part}.csv", "user,item,event,code\n" + "".join(rows))
    # The conditions overlap, and read `code` as a number and as text.
    conditions = {"a": "code = 7", "b": "code = '007'", "c": "code > 5", "d": "code LIKE '1%'", "e": None}
    edges = {name: build_edge_table("log", where=where, id="event") for name, where in conditions.items()}
    expected = {}
    for name, table in edges.items():
        expected |= list_edges(parse_config({"edges": {name: table}}, tmp_path / "agcn.yaml"))
    assert len(expected["b"]) < len(expected["a"]) < len(expected["c"]) < len(expected["e"])
    open_source = Mock(wraps=table_reader.open_source)
    monkeypatch.setattr(table_reader, "open_source", open_source)
    assert list_edges(parse_config({"edges": edges}, tmp_path / "agcn.yaml")) == expected
    assert open_source.call_count == 3


def test_edge_type_that_selects_no_row_of_a_shared_file_is_refused(tmp_path, write_file):
    file = write_file("log.csv", "user,item,event\nu1,a,click\nu2,b,Purchase\n")
    edges = {name: build_edge_table(file, where=f"event = '{name}'") for name in ("click", "purchase")}
    with pytest.raises(AgcnError, match=r"log.csv \(purchase\) has no usable row: 1 fail the where condition"):
        list(read_edges(parse_config({"edges": edges}, tmp_path / "agcn.yaml")))


def read_item_batch(tmp_path, file, attributes):
    nodes = {"item": {"file": file, "column": "id", "attributes": attributes}}
    config = parse_config({"edges": {"click": build_edge_table("log.csv")}, "nodes": nodes}, tmp_path / "agcn.yaml")
    (batch,) = read_nodes(config)
    return batch


@pytest.mark.parametrize(
    ("last_row", "expected_ids"), [("Total,,7.5", ["a", "b"]), ("Total,yoghurt,7.5", ["a", "b", "Total"])]
)
def test_row_of_totals_is_not_a_node(tmp_path, write_file, last_row, expected_ids):
    file = write_file("items.csv", f"id,kind,price\na,tea,5\nb,jam,2.5\n{last_row}\n,,\n")
    assert read_item_batch(tmp_path, file, {"kind": "category", "price": "number"}).ids.to_pylist() == expected_ids


def test_path_through_list_gives_tags_of_a_node(tmp_path, write_file):
    records = [{"id": "a", "genres": [{"name": "Jazz"}, {"name": "Soul"}]}, {"id": "b", "genres": []}]
    batch = read_item_batch(tmp_path, write_file("items.jsonl", records), {"genres.name": "tags"})
    assert [list(parse_tags(text)) for text in batch.versions.texts[:, 0]] == [["Jazz", "Soul"], []]


@pytest.mark.parametrize(
    ("values", "has_warning"),
    [
        (["Comedy|Drama", "Action|Comedy", "Horror"], True),
        (["Comedy|Drama", "Drama", "Horror", "Action"], True),
        (["Black | white", "Red", "Green", "Blue"], False),
    ],
)
def test_category_that_holds_tags_gives_a_warning(tmp_path, write_file, caplog, values, has_warning):
    file = write_file("items.csv", "id,genres\n" + "".join(f"i{index},{value}\n" for index, value in enumerate(values)))
    read_item_batch(tmp_path, file, {"genres": "category"})
    assert ("declare it as tags" in caplog.text) == has_warning
