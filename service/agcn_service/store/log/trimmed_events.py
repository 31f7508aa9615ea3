"""Fingerprints of the events that have left the log, kept until a load has found them in its files."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import orjson

from agcn_core.graph.event_identity import NO_ID
from agcn_core.graph.fingerprints import Fingerprints, get_fingerprint_dtype
from agcn_core.graph.schema import Schema
from agcn_core.timestamps import NO_TIMESTAMP
from agcn_service.store.client.client import build_command, build_script_command
from agcn_service.store.log.store_logs import StoreLogs

_BLOCK_SIZE = 256  # Fingerprints in one stream entry.
_PAGE_SIZE = 64  # Stream entries in one command.


class TrimmedBlock(NamedTuple):
    """Trimmed events of one edge type."""

    edge_type: str
    attributes: list[str]  # "NAME:TYPE" for each column of the fingerprints' values.
    is_confirmed: bool  # A load has found them. They are kept only so that no other event is matched with their rows.
    fingerprints: Fingerprints

    def convert(self, schema: Schema, renames: Mapping[str, str]) -> "TrimmedBlock | None":
        """Return the block under another schema, or None if that has no such edge type."""
        name = renames.get(self.edge_type, self.edge_type)
        if (edge := next((edge for edge in schema.edges if edge.name == name), None)) is None:
            return None
        attributes = list_attributes(schema)
        converted = np.zeros(len(self.fingerprints), get_fingerprint_dtype(len(attributes)))
        for field in ("position", "time", "source", "target", "id"):
            converted[field] = self.fingerprints[field]
        for column, attribute in enumerate(attributes):
            if attribute in self.attributes:
                converted["values"][:, column] = self.fingerprints["values"][:, self.attributes.index(attribute)]
        if not edge.timed:
            converted["time"] = NO_TIMESTAMP
        if name != self.edge_type:  # The name seeds the hash of an id.
            converted["id"] = NO_ID
        return TrimmedBlock(name, attributes, self.is_confirmed, converted)


def list_attributes(schema: Schema) -> list[str]:
    """Return "NAME:TYPE" for each edge attribute of `schema`, in column order."""
    return [f"{attribute.name}:{attribute.kind}" for attribute in schema.edge_attributes]


class TrimmedEvents:
    """A Redis stream of blocks. Workers that trim at the same time may store an event twice."""

    def __init__(self, logs: StoreLogs) -> None:
        self._client = logs.client
        self._key = logs.keys.build_key("events", "fingerprints")
        self._format_1_key = logs.keys.trimmed
        self._read_entry_ids: list[bytes] = []

    async def append(self, block: TrimmedBlock) -> None:
        header = orjson.dumps((block.edge_type, block.attributes, block.is_confirmed))
        for start in range(0, len(block.fingerprints), _BLOCK_SIZE):
            content = block.fingerprints[start : start + _BLOCK_SIZE].tobytes()
            await self._client.write(build_script_command("append_fingerprints", [self._key], header, content))

    async def read(self) -> list[TrimmedBlock]:
        """Read all stored fingerprints, with one block for each distinct header."""
        contents: dict[bytes, bytearray] = {}
        start = b"-"
        while entries := await self._client.read(build_command("XRANGE", self._key, start, "+", "COUNT", _PAGE_SIZE)):
            for entry_id, (header, content) in entries:
                contents.setdefault(header, bytearray()).extend(content)
                self._read_entry_ids.append(entry_id)
            start = b"(" + entries[-1][0]
        blocks = await self._read_format_1()
        for header, content in contents.items():
            edge_type, attributes, is_confirmed = orjson.loads(header)
            fingerprints = np.frombuffer(content, get_fingerprint_dtype(len(attributes)))
            blocks.append(TrimmedBlock(edge_type, attributes, is_confirmed, fingerprints))
        return blocks

    async def _read_format_1(self) -> list[TrimmedBlock]:
        """Version 0.1.0 kept only the newest trimmed event of each edge type, without its attributes."""
        fields = await self._client.read(build_command("HGETALL", self._format_1_key))
        blocks = []
        for edge_type, text in zip(fields[::2], fields[1::2], strict=True):
            _sort_key, *integers, _content_hash = orjson.loads(text)
            fingerprints = np.array(integers, "<i8").view(get_fingerprint_dtype(0))
            blocks.append(TrimmedBlock(edge_type.decode(), [], False, fingerprints))
        return blocks

    async def replace(self, blocks: list[TrimmedBlock]) -> None:
        """Store `blocks` in place of all that `read` returned."""
        for block in blocks:
            await self.append(block)
        for start in range(0, len(self._read_entry_ids), _PAGE_SIZE):
            await self._client.write(
                build_command("XDEL", self._key, *self._read_entry_ids[start : start + _PAGE_SIZE])
            )
        await self._client.write(build_command("DEL", self._format_1_key))
