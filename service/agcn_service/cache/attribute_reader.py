"""Attributes as callers see them. A record has only their codes, so texts are read from the store, and cached."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from agcn_core.arrays import Int64Array
from agcn_core.graph.adjacency import NOT_FOUND, find_slots
from agcn_core.graph.content import parse_tags
from agcn_core.graph.encoding import MISSING_VALUE, decode_number, encode_categories
from agcn_core.graph.schema import Attribute
from agcn_core.graph.terms import find_latest_versions, read_values
from agcn_service.cache.graph_cache import GraphCache
from agcn_service.store.layout import get_text_table

_MAX_CACHED_BYTES = 16 << 20
_ENTRY_OVERHEAD_BYTES = 200
_LABEL_OWNER = 0  # In place of a node key, since a category's label is shared.
_TEXTS_PER_READ = 256

_TextKey = tuple[int, int]  # A node key or _LABEL_OWNER, and a code. A changed text has another code.


def decode_value(attribute: Attribute, code: int, text: str | None) -> Any:
    """Return the JSON value of `code`, whose stored text is `text` unless it is a number."""
    if attribute.kind == "tags":
        return parse_tags(text or "")
    if code == MISSING_VALUE:
        return None
    return decode_number(code) if attribute.kind == "number" else text


class AttributeReader:
    def __init__(self, graph_cache: GraphCache) -> None:
        self._graph_cache = graph_cache
        self._texts: dict[_TextKey, str] = {}
        self._byte_count = 0

    async def read_attributes(self, keys: Int64Array, columns: Sequence[int]) -> list[dict[str, Any]]:
        """Return the attributes of `columns`, by name, for each node. An unknown node has no values.

        Raises:
            StoreError: If a read fails or the circuit breaker is open.
        """
        graph_cache, attributes = self._graph_cache, []
        for start in range(0, len(keys), _TEXTS_PER_READ):
            chunk = keys[start : start + _TEXTS_PER_READ]
            if len(graph_cache.records.find_missing(chunk)):
                await graph_cache.ensure_cached(chunk)
            rows = self._read_codes(chunk, columns)
            attributes += self._decode_rows(chunk, columns, rows, await self._read_texts(chunk, columns, rows))
        return attributes

    def get_cached_attributes(self, keys: Int64Array, columns: Sequence[int]) -> list[dict[str, Any]]:
        """Do the same as `read_attributes` without the store, and leave out the attributes that are not cached."""
        return self._decode_rows(keys, columns, self._read_codes(keys, columns), self._texts)

    def _read_codes(self, keys: Int64Array, columns: Sequence[int]) -> list[list[int]]:
        """Return each node's codes, or none if its record is not cached."""
        graph = self._graph_cache.graph
        slots = find_slots(graph, keys)
        rows = read_values(graph, find_latest_versions(graph, slots))[:, columns].tolist()
        return [[] if slot == NOT_FOUND else row for slot, row in zip(slots.tolist(), rows, strict=True)]

    async def _read_texts(self, keys: Int64Array, columns: Sequence[int], rows: list[list[int]]) -> dict[_TextKey, str]:
        schema, store, texts = self._graph_cache.records.schema, self._graph_cache.store, dict[_TextKey, str]()
        for index, column in enumerate(columns):
            if (attribute_type := schema.node_attributes[column].kind) == "number":
                continue
            owners = [_LABEL_OWNER] * len(keys) if attribute_type == "category" else keys.tolist()
            text_keys = {(owner, row[index]) for owner, row in zip(owners, rows, strict=True) if row and row[index]}
            texts |= {text_key: self._texts[text_key] for text_key in text_keys if text_key in self._texts}
            if not (missing := [*text_keys - texts.keys()]):
                continue
            self._graph_cache.circuit_breaker.raise_if_open()
            if attribute_type == "category":
                labels = await store.read_labels([code for _, code in missing])
                values = [labels.get(code, "") for _, code in missing]
            else:
                table = get_text_table(schema.node_content_columns.index(column))
                stored = await self._graph_cache.bulk_reader.read_stored(np.array([key for key, _ in missing]), table)
                values = [(value or b"").decode() for value in stored.values]
            texts |= dict(zip(missing, values, strict=True))
            self._cache_texts([owner for owner, _ in missing], values)
        return texts

    def _cache_texts(self, owners: list[int], texts: list[str]) -> None:
        """Cache each text under its own code, which is not the record's if the node changed between the two reads."""
        if self._byte_count > _MAX_CACHED_BYTES:
            self._texts, self._byte_count = {}, 0
        self._texts.update(zip(zip(owners, encode_categories(texts).tolist(), strict=True), texts, strict=True))
        self._byte_count += sum(map(len, texts)) + _ENTRY_OVERHEAD_BYTES * len(texts)

    def _decode_rows(
        self, keys: Int64Array, columns: Sequence[int], rows: list[list[int]], texts: dict[_TextKey, str]
    ) -> list[dict[str, Any]]:
        attributes = [self._graph_cache.records.schema.node_attributes[column] for column in columns]
        nodes: list[dict[str, Any]] = [{} for _ in rows]
        for key, row, node in zip(keys.tolist(), rows, nodes, strict=True):
            for attribute, code in zip(attributes, row, strict=False):
                text = texts.get((_LABEL_OWNER if attribute.kind == "category" else key, code))
                if text is not None or code == MISSING_VALUE or attribute.kind == "number":
                    node[attribute.name] = decode_value(attribute, code, text)
        return nodes
