import csv
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agcn_core.errors import AgcnError
from agcn_core.tables.csv_escaping import escape_formulas, unescape_formulas
from agcn_core.tables.pairs_reader import read_sources
from agcn_core.tables.writer import write_table

FORMULAS = ["=1+1", "@SUM(A1)", "+cmd|' /C calc'!A0", "-2+3", '=HYPERLINK("x","y")', "\t=1", " =1", "'=1", "\r=1"]
HARMLESS_TEXTS = ["-5", "+4412", "-1.5e-07", "+ab/Cd9+xw==", "-Ab_c-9xYzQ", "'tis", "a=b", "-"]


@pytest.mark.parametrize(("suffix", "separator"), [("csv", ","), ("tsv", "\t")])
def test_write_table_escapes_formulas_reversibly(tmp_path, suffix, separator):
    file, ids = tmp_path / f"out.{suffix}", FORMULAS + HARMLESS_TEXTS
    write_table(pa.table({"source": ids, "=name": pa.array(ids).dictionary_encode()}), file)
    with file.open(newline="") as stream:
        header, *rows = csv.reader(stream, delimiter=separator)
    assert header == ["source", "'=name"]
    assert rows == [[cell, cell] for cell in [f"'{formula}" for formula in FORMULAS] + HARMLESS_TEXTS]
    assert list(read_sources(file)) == [ids]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("'=+-@ \ta1(", max_size=6), min_size=1))
def test_unescape_formulas_inverts_escape_formulas(texts):
    assert unescape_formulas(escape_formulas(pa.array(texts))).to_pylist() == texts


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, AgcnError])
@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.jsonl.gz"])
def test_write_table_failure_keeps_existing_file(tmp_path, name, error_type):
    batch, file = pa.record_batch({"source": ["a"]}), tmp_path / name

    def generate_failing_batches():
        yield batch
        raise error_type

    file.write_text("earlier")
    with pytest.raises(error_type):
        write_table(pa.RecordBatchReader.from_batches(batch.schema, generate_failing_batches()), file)
    assert (list(tmp_path.iterdir()), file.read_text()) == ([file], "earlier")


def test_write_table_formats_nested_and_decimal_columns(tmp_path):
    table = pa.table({"tags": [["a", "b"], None], "cost": [Decimal("1.50"), None]})
    write_table(table, tmp_path / "out.csv")
    write_table(table, tmp_path / "out.jsonl")
    assert (tmp_path / "out.csv").read_text() == 'tags,cost\n"[""a"",""b""]",1.50\n,\n'
    assert (tmp_path / "out.jsonl").read_text() == '{"tags":["a","b"],"cost":"1.50"}\n{"tags":null,"cost":null}\n'


def test_write_table_writes_header_of_empty_table(tmp_path):
    write_table(pa.table({"source": pa.array([], pa.string())}), tmp_path / "new/out.csv")
    assert (tmp_path / "new/out.csv").read_text() == "source\n"


@pytest.mark.parametrize(("name", "message"), [("out.xlsx", "must end in"), ("file/out.csv", "Cannot write")])
def test_write_table_rejects_invalid_destination(tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(AgcnError, match=message):
        write_table(pa.table({"a": [1]}), tmp_path / name)
