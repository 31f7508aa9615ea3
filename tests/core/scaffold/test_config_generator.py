import os
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from agcn_core.config.loader import load_config
from agcn_core.config.tables import FileFormat
from agcn_core.errors import AgcnError
from agcn_core.scaffold.config_generator import generate_config
from agcn_core.tables.graph_reader import read_edges, read_nodes
from agcn_core.tables.writer import write_table


def generate_and_load(tmp_path, file, *columns, file_format=None):
    """Generate a configuration, and return it as loaded from its file, with the notes."""
    config_file = tmp_path / "project/agcn.yaml"
    config_file.parent.mkdir(exist_ok=True)
    generated = generate_config(file, *columns, config_file, file_format)
    config_file.write_text(generated.text, encoding="utf-8")
    return load_config(config_file), "\n".join(generated.notes)


def count_edges(config):
    return sum(len(batch.time) for batch in read_edges(config))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_generate_config_includes_useful_columns_and_explains_exclusions(tmp_path, suffix):
    rng = np.random.default_rng(0)
    row_count = 2000
    user = rng.integers(0, 60, row_count)
    item = rng.integers(0, 40, row_count)
    time = 1_700_000_000 + np.arange(row_count) * 60
    quantity = np.where(np.arange(row_count) < 25, -1, rng.integers(1, 9, row_count))
    included = {
        "basket_id": ("category", user * 100 + rng.integers(0, 5, row_count)),
        "stars": ("category", rng.integers(1, 6, row_count)),
        "country": ("category", np.array(["NA", "DE", "FR"])[user % 3]),
        "price": ("number", rng.random(40)[item]),
        "Order Qty": ("number", quantity),
    }
    excluded = {
        "shop": ("only one value", np.ones(row_count)),
        "note": ("empty", pa.nulls(row_count, pa.string())),
        "row": ("its own value", np.arange(row_count)),
        "title": ("names the item", [f"Item {number}" for number in item]),
        "review": ("free text", [f"{number % 9} " + "word " * 30 for number in range(row_count)]),
        "views": ("total for each item.*leak", np.bincount(item)[item]),
        "avg_spend": ("total for each user.*leak", rng.random(60)[user]),
        "shipped": ("times.*leak", (time + 86_400).astype("datetime64[s]")),
        "was_returned": ("after the event.*leak", rng.random(row_count) < 0.1),
    }
    columns = {name: values for name, (_, values) in (included | excluded).items()}
    file = tmp_path / f"log.{suffix}"
    write_table(pa.table({"User": user, "item": item, "at": time, **columns}), file)
    config, notes = generate_and_load(tmp_path, file, "user", "item", "at")
    edge = config.edges["click"]
    assert edge.attributes == {name: attribute_type for name, (attribute_type, _) in included.items()}
    for name, (reason, _) in excluded.items():
        assert re.search(f"Left out {name}: .*{reason}", notes), name
    assert (edge.file, edge.where) == (f"../log.{suffix}", '"Order Qty" > 0')
    assert "25 rows have a negative Order Qty" in notes
    assert {name: scenario.task for name, scenario in config.scenarios.items()} == {"feed": "u2i", "similar": "i2i"}
    assert config.scenarios["feed"].exclude_seen is False
    assert count_edges(config) == row_count - 25


def test_generate_config_quotes_special_column_names(tmp_path):
    names = ["null", "a: b # c", "{x}\ny", "no"]
    columns = [["a", "a", "b", None], [1, 2, 1, 1], [1, 2, 2, 1], [1, 1, 1, 1]]
    file = tmp_path / "it's [a] #1.parquet"
    write_table(pa.table(columns, names), file)
    config, notes = generate_and_load(tmp_path, file, *names[:2], None)
    assert (count_edges(config), list(config.edges["click"].attributes)) == (3, [names[2]])
    assert config.scenarios["feed"].exclude_seen is True
    assert "1 rows (25%) have no null" in notes


def test_generate_config_keeps_format_of_headerless_file(tmp_path):
    file = tmp_path / "u.data"
    file.write_text("196\t242\t881250949\n186\t302\t891717742\n")
    config, _ = generate_and_load(
        tmp_path, file, "u", "i", "t", file_format=FileFormat(columns=("u", "i", "t"), separator="\t")
    )
    assert count_edges(config) == 2


def test_generate_config_requests_time_format_for_ambiguous_dates(tmp_path):
    file = tmp_path / "log.csv"
    file.write_text("u,i,t\n1,2,01/02/2024\n")
    config, notes = generate_and_load(tmp_path, file, "u", "i", "t")
    assert "set time_format to day-first or month-first" in notes
    with pytest.raises(AgcnError, match="time_format"):
        count_edges(config)


@pytest.mark.parametrize(
    ("columns", "message"),
    [(("who", "i", None), "it has u, i, t"), (("u", "u", None), "different"), (("u", "i", "t"), "not a time")],
)
def test_generate_config_rejects_invalid_columns(tmp_path, columns, message):
    file = tmp_path / "log.csv"
    file.write_text("u,i,t\n1,2,red\n")
    with pytest.raises(AgcnError, match=message):
        generate_and_load(tmp_path, file, *columns)


def test_generate_config_skips_footer_without_ids(tmp_path):
    file = tmp_path / "log.csv"
    file.write_text("t,u,i\n2024-01-02,1,2\nTotal,,\n")
    assert count_edges(generate_and_load(tmp_path, file, "u", "i", "t")[0]) == 1


def test_generate_config_judges_columns_by_the_rows_that_have_both_ids(tmp_path):
    rows = [f"u{index % 7},i{index % 5},product" for index in range(70)] + [f"u{index},,home" for index in range(7)]
    (tmp_path / "log.csv").write_text("\n".join(["user,item,page", *rows]))
    config, notes = generate_and_load(tmp_path, tmp_path / "log.csv", "user", "item", None)
    assert config.edges["click"].attributes == {}
    assert "Left out page: it has only one value." in notes


@pytest.mark.skipif("AGCN_DATA" not in os.environ, reason="needs the public data sets")
def test_generate_config_handles_unmodified_retail_data(tmp_path):
    file = Path(os.environ["AGCN_DATA"]) / "retail/sales.csv.gz"
    config, notes = generate_and_load(tmp_path, file, "CustomerID", "StockCode", "InvoiceDate")
    expected_attributes = {"InvoiceNo": "category", "Country": "category", "Quantity": "number", "UnitPrice": "number"}
    assert (config.edges["click"].attributes, config.edges["click"].where) == (expected_attributes, "Quantity > 0")
    assert "135,080 rows (25%) have no CustomerID" in notes


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_generate_config_proposes_types_for_an_item_file(tmp_path, suffix):
    numbers = range(60)
    write_table(pa.table({"user": [n % 7 for n in numbers], "sku": [*numbers]}), tmp_path / "log.csv")
    columns = {
        "name": ("text", [f"Oak table, model {n}" for n in numbers]),
        "colours": ("tags", [["red", "blue"][: n % 3] for n in numbers]),
        "genres": ("tags", ["a;b" if n % 2 else "c" for n in numbers]),
        "town": ("category", [f"Town {n % 4}, France" for n in numbers]),
        "seller_id": ("category", [n % 9 for n in numbers]),
        "price": ("number", [n / 4 for n in numbers]),
        "image": (None, [f"https://example.com/{n}" for n in numbers]),
        "total_sales": (None, [n % 11 for n in numbers]),
    }
    table = pa.table({name: values for name, (_, values) in columns.items()} | {"SKU": [*numbers]})
    write_table(table, tmp_path / f"items.{suffix}")
    generated = generate_config(
        tmp_path / "log.csv", "user", "sku", None, tmp_path / "agcn.yaml", None, tmp_path / f"items.{suffix}"
    )
    (tmp_path / "agcn.yaml").write_text(generated.text)
    config = load_config(tmp_path / "agcn.yaml")
    assert config.nodes["item"].attributes == {name: kind for name, (kind, _) in columns.items() if kind}
    assert next(read_nodes(config)).versions.texts[1].tolist() == ['["red"]', '["a","b"]', "Oak table, model 1"]
    write_table(table.drop_columns("SKU"), tmp_path / f"items.{suffix}")
    with pytest.raises(AgcnError, match="none of the log's items in name; name its id column sku"):
        generate_config(
            tmp_path / "log.csv", "user", "sku", None, tmp_path / "agcn.yaml", None, tmp_path / f"items.{suffix}"
        )
