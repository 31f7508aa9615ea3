"""Dotted paths into structs, JSON and JSON text, such as `context.user.id` and `items.item_id`, as SQL."""

from collections.abc import Callable, Sequence

from agcn_core.tables.columns import JSON_LIST, NESTED_TYPES, Column, get_container_type, normalise_name, quote_literal

EACH_ELEMENT = "*"
_SAMPLE_SIZE = 10_000  # The values from which a step's type, and usually its key, is found.
_ENTRY_KEYS = ("key", "name")  # Beside "value", these make a list a mapping, as in GA4's and Shopify's exports.
_TYPED_VALUE_KEYS = ("string_value", "int_value", "double_value", "float_value")  # GA4 fills one of these.


def build_pointer_sql(*keys: str) -> str:
    """Return the JSON pointer to `keys` as an SQL literal."""
    return quote_literal("".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys))


def _match_key(keys: Sequence[str], steps: Sequence[str]) -> tuple[str, int] | None:
    """Return the key that the first of `steps` name, and their number, since a key may itself have dots."""
    for length in range(len(steps), 0, -1):
        name = ".".join(steps[:length])
        if matches := [name] * (name in keys) or [key for key in keys if normalise_name(key) == normalise_name(name)]:
            return matches[0], length
    return None


class PathResolver:
    """Its arguments are the methods of a `TableSource` that have the same names.

    Attributes:
        alternatives: After a path was not found, the paths that exist at the step that failed.
        siblings: For each column that was found, the paths of the keys beside its own.
    """

    def __init__(
        self,
        add_expression: Callable[[str], str],
        expand_list: Callable[[str], str],
        fetch_values: Callable[[str], list[str]],
    ) -> None:
        self._add_expression, self._expand_list, self._fetch_values = add_expression, expand_list, fetch_values
        self._elements: dict[str, str] = {}  # By the path of an expanded list, the SQL of its element.
        self.alternatives: list[str] = []
        self.siblings: dict[str, list[str]] = {}

    def resolve(self, root: Column, steps: Sequence[str], expands_lists: bool) -> Column | None:
        """Return the column at `steps` inside `root`, or None if no row has it."""
        if not steps:
            return root
        value = f"to_json({root.sql})" if root.type in NESTED_TYPES else f"TRY_CAST({root.sql}::VARCHAR AS JSON)"
        path, siblings = root.name, list[str]()
        while steps:
            if (json_types := self._sample_types(value)) == {"VARCHAR"}:  # JSON that was encoded twice.
                value = f"TRY_CAST(json_extract_string({value}, '$') AS JSON)"
                json_types = self._sample_types(value)
            if "ARRAY" in json_types and path not in self._elements:
                elements = f"CASE json_type({value}) WHEN 'ARRAY' THEN json_extract({value}, '$[*]') ELSE [{value}] END"
                keys = self._list_keys(f"unnest({elements})", "unnest(json_keys(value))", steps)
                entry_key = next((key for key in _ENTRY_KEYS if key in keys and "value" in keys), None)
                if entry_key and steps[0] != EACH_ELEMENT and not _match_key(keys, steps):
                    return self._resolve_entry(path, elements, entry_key, steps)
                if not expands_lists:
                    return self._collect_values(path, elements, keys, steps)
                self._elements[path] = self._expand_list(elements)
            value = self._elements.get(path, value)
            if steps[0] == EACH_ELEMENT:
                path, steps = f"{path}.{EACH_ELEMENT}", steps[1:]
                continue
            keys = self._list_keys(value, "unnest(json_keys(value))", steps)
            siblings = [f"{path}.{key}" for key in keys]
            if not (match := _match_key(keys, steps)):
                self.alternatives = siblings
                return None
            value = f"json_extract({value}, {build_pointer_sql(match[0])})"
            path, steps = f"{path}.{match[0]}", steps[match[1] :]
        self.siblings[path] = siblings
        return self._build_column(path, value)

    def _resolve_entry(self, path: str, elements: str, entry_key: str, steps: Sequence[str]) -> Column | None:
        name_sql = f"json_extract_string(value, '/{entry_key}')"
        names = self._list_keys(f"unnest({elements})", name_sql, steps)
        if not (match := _match_key(names, steps)):
            self.alternatives = [f"{path}.{name}" for name in names]
            return None
        name, remaining_steps = match[0], steps[match[1] :]
        entry = self._add_expression(f"list_filter({elements}, lambda value: {name_sql} = {quote_literal(name)})[1]")
        remaining_steps = remaining_steps[1:] if remaining_steps[:1] == ["value"] else remaining_steps
        pointers = [remaining_steps] if remaining_steps else [*([key] for key in _TYPED_VALUE_KEYS), []]
        values = (f"nullif(json_extract({entry}, {build_pointer_sql('value', *keys)}), 'null')" for keys in pointers)
        return self._build_column(".".join([path, name, *steps[match[1] :]]), f"coalesce({', '.join(values)})")

    def _collect_values(self, path: str, elements: str, keys: list[str], steps: Sequence[str]) -> Column | None:
        if not (match := _match_key(keys, steps)):
            self.alternatives = [f"{path}.{key}" for key in keys]
            return None
        key_path = match[0], *steps[match[1] :]
        values = f"list_transform({elements}, lambda value: json_extract(value, {build_pointer_sql(*key_path)}))"
        sql = f"to_json(list_filter({values}, lambda value: json_type(value) <> 'NULL'))::VARCHAR"
        return Column(".".join([path, *key_path]), self._add_expression(sql), JSON_LIST)

    def _build_column(self, path: str, value_sql: str) -> Column:
        value = self._add_expression(value_sql)
        text = f"json_extract_string({value}, '$')"
        # In scientific notation an id is refused as rounded, and a time or a number is still read.
        sql = rf"""CASE WHEN json_type({value}) <> 'DOUBLE' THEN {text}
            WHEN regexp_matches({text}, '^-?\d{{16,}}\.|e\d') THEN printf('%.16E', {text}::DOUBLE)
            ELSE regexp_replace({text}, '\.0$', '') END"""
        return Column(path, self._add_expression(sql), get_container_type(self._sample_types(value)) or "varchar")

    def _select_values(self, value_sql: str, limit: int | None) -> str:
        values = f"(SELECT {value_sql} AS value FROM source)"
        return f"(FROM {values} WHERE json_type(value) <> 'NULL' LIMIT {limit or 'ALL'})"

    def _sample_types(self, value_sql: str) -> set[str]:
        query = f"SELECT DISTINCT json_type(value) FROM {self._select_values(value_sql, _SAMPLE_SIZE)}"
        return set(self._fetch_values(query))

    def _list_keys(self, value_sql: str, key_sql: str, steps: Sequence[str]) -> list[str]:
        """Return the results of `key_sql` on a sample of `value_sql`, or on all if none of those matches `steps`."""
        for limit in (_SAMPLE_SIZE, None):
            query = f"SELECT DISTINCT key FROM (SELECT {key_sql} AS key FROM {self._select_values(value_sql, limit)})"
            keys = sorted(key for key in self._fetch_values(query) if key is not None)
            if _match_key(keys, steps) or keys in (["key", "value"], ["name", "value"]) or steps[0] == EACH_ELEMENT:
                break
        return keys
