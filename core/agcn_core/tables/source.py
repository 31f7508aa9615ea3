"""A table as the DuckDB view `source`, with lookup of its columns by name or by path."""

from collections.abc import Callable, Sequence
from typing import Any

import duckdb
import pyarrow as pa

from agcn_core.config.tables import FileFormat
from agcn_core.errors import AgcnError
from agcn_core.tables.columns import Column, normalise_name, quote_literal, truncate_text
from agcn_core.tables.nested_paths import PathResolver

ROW_NUMBER = '"#input_row"'  # Once a list is expanded: the number of the file's row that an element is from.


class TableSource:
    """`file_format` is None for a table without settings, such as pairs.

    Attributes:
        allows_absent_columns: Whether `get_column` gives nulls for an absent column, since other files may have it.
        absent_columns: The error of each such column, by name.
    """

    def __init__(self, name: str, connection: duckdb.DuckDBPyConnection, file_format: FileFormat | None) -> None:
        self.name = name
        self.connection = connection
        self.has_settings = file_format is not None
        self.file_format = file_format or FileFormat()
        self.separator: str | None = None  # Only delimited text has one.
        self.is_verbatim = False  # True for one of our exports, whose text needs no normalisation.
        self.has_variable_keys = False  # True for JSON, in which a file's rows may all lack a key.
        self.has_expanded_list = False
        self.allows_absent_columns = False
        self.absent_columns: dict[str, AgcnError] = {}
        self.columns: list[Column] = []
        self.warned_columns: set[Column] = set()  # Columns whose suspicious ids have been logged.
        self._derived_columns: dict[str, Column] = {}
        self._paths = PathResolver(self.add_expression, self.expand_list, self.fetch_values)
        self._function_names: set[str] = set()
        self._table: pa.Table | None = None  # A dataframe, whose types DuckDB would not all give back.
        self._query, self._expression_count = "FROM input", 0

    def attach_relation(self, relation: duckdb.DuckDBPyRelation, names: Sequence[str]) -> None:
        """Use the rows of `relation`, whose columns have `names`."""
        self.columns = [Column(name, f'"#{index}"', relation.types[index].id) for index, name in enumerate(names)]
        self._expression_count = len(names)
        projection = ", ".join(f"#{index + 1} AS {column.sql}" for index, column in enumerate(self.columns))
        relation.project(projection).create_view("input")
        self._set_query("FROM input")

    def attach_table(self, table: pa.Table) -> None:
        """Use the rows of `table`."""
        numbered = table.rename_columns([f"c{index}" for index in range(table.num_columns)])
        self.attach_relation(self.connection.from_arrow(numbered), table.column_names)
        self._table = table

    def _set_query(self, query: str) -> None:
        self._query = query
        self.connection.execute(f"CREATE OR REPLACE VIEW source AS {query}")

    def add_expression(self, sql: str) -> str:
        """Add `sql` to the view, and return its SQL name."""
        name = f'"#{self._expression_count}"'
        self._expression_count += 1
        self._set_query(f"SELECT *, {sql} AS {name} FROM ({self._query})")
        return name

    def expand_list(self, list_sql: str) -> str:
        """Give the view a row for each element of `list_sql`, or one for an empty list. Return the element's name."""
        if not self.has_expanded_list:
            self.has_expanded_list = True
            self._set_query(f"SELECT *, row_number() OVER () AS {ROW_NUMBER} FROM ({self._query})")
        elements = self.add_expression(list_sql)
        return self.add_expression(f"unnest(CASE WHEN len({elements}) > 0 THEN {elements} ELSE [NULL] END)")

    def filter_rows(self, condition_sql: str) -> None:
        """Keep in the view only the rows that meet `condition_sql`."""
        self._set_query(f"FROM ({self._query}) WHERE {condition_sql}")

    def register_function(self, name: str, function: Callable[..., Any], parameters: Any, result: Any) -> None:
        """Make a function of Arrow arrays, which may return nulls, callable from SQL."""
        if name not in self._function_names:
            self._function_names.add(name)
            options: dict[str, Any] = {"type": "arrow", "null_handling": "special"}
            self.connection.create_function(name, function, parameters, result, **options)

    def materialise(self, limit: int | None = None) -> pa.Table:
        """Read the unparsed rows, or the first `limit`, into memory, and return `columns`. Later queries read that."""
        if self._table is not None and limit is None:
            return self._table
        table = self.connection.sql(f"FROM source LIMIT {limit or 'ALL'}").to_arrow_table()
        self.connection.from_arrow(table).create_view("input")
        self._set_query("FROM input")
        selected = table.select([column.sql.strip('"') for column in self.columns])
        return selected.rename_columns([column.name for column in self.columns])

    def find_column(self, name: str, expands_lists: bool = False) -> Column | None:
        """Return the column called `name`, by exact and then by normalised name, or else at the dotted path `name`.

        Args:
            name: The name or the path.
            expands_lists: Whether a path through a list gives a row for each element. Otherwise it gives a list,
                unless an earlier call expanded the same one.

        Raises:
            AgcnError: If several columns match.
        """
        if name in self._derived_columns:
            return self._derived_columns[name]
        parts, self._paths.alternatives = name.split("."), []
        for length in range(len(parts), 0, -1):
            if root := self._find_top_level_column(".".join(parts[:length])):
                column = self._paths.resolve(self._decode_bytes(root), parts[length:], expands_lists)
                if column and column != root:
                    self._derived_columns[name] = column
                return column
        return None

    def _find_top_level_column(self, name: str) -> Column | None:
        matches = [column for column in self.columns if column.name == name]
        matches = matches or [column for column in self.columns if normalise_name(column.name) == normalise_name(name)]
        if len(matches) > 1:
            raise AgcnError(f'{self.name} has {len(matches)} columns called "{name}".')
        return matches[0] if matches else None

    def _decode_bytes(self, column: Column) -> Column:
        if column.type != "blob":
            return column
        message = quote_literal(f"{column.name} holds bytes that are not UTF-8; export it as text.")
        sql = f"CASE WHEN {column.sql} IS NOT NULL THEN coalesce(try(decode({column.sql})), error({message})) END"
        return Column(column.name, self.add_expression(sql), "varchar")

    def list_sibling_paths(self, column: Column) -> list[str]:
        """Return the paths of all keys of the object in which `find_column` found `column`."""
        return self._paths.siblings.get(column.name, [])

    def get_column(self, name: str, expands_lists: bool = False) -> Column:
        """Return the result of `find_column`.

        Raises:
            AgcnError: If several columns match, or none does and `allows_absent_columns` is not set.
        """
        if column := self.find_column(name, expands_lists):
            return column
        listed = self._paths.alternatives or [column.name for column in self.columns]
        names = ", ".join(map(truncate_text, listed[:40]))
        is_headerless = self.separator and any(column.name.isdigit() for column in self.columns)
        hint = self.select_remedy(" If it has no header, set columns.", " It needs a header.") if is_headerless else ""
        if self.separator and self.columns[0].name.startswith("{"):
            hint = self.select_remedy(" If it is JSON, set format to jsonl.", "")
        elif self.separator and len(self.columns) == 1:
            hint += self.select_remedy(" If that is several names, set separator.", "")
        error = AgcnError(f'{self.name} has no column "{name}"; it has {names}.{hint}')
        if not self.allows_absent_columns:
            raise error
        self.absent_columns[name] = error
        self._derived_columns[name] = Column(name, self.add_expression("NULL::VARCHAR"), "varchar")
        return self._derived_columns[name]

    def select_remedy(self, with_settings: str, without_settings: str) -> str:
        """Return the remedy for an error message that applies, by whether the table has settings."""
        return with_settings if self.has_settings else without_settings

    def fetch_first_row(self, query: str) -> tuple[Any, ...]:
        """Run `query`, and return its first row, or an empty tuple if it has none."""
        return next(iter(self.connection.sql(query).fetchall()), ())

    def fetch_values(self, query: str) -> list[Any]:
        """Run `query`, and return its first column."""
        return [row[0] for row in self.connection.sql(query).fetchall()]
