"""Reading the edge and node tables of a configuration, as batches or as a whole graph."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from agcn_core.config.root import Config
from agcn_core.config.tables import EdgeTable
from agcn_core.graph.adjacency import AdjacencyRows, Graph, NodeVersions, build_graph
from agcn_core.graph.batches import EdgeBatch, NodeBatch
from agcn_core.graph.content import encode_context_tokens
from agcn_core.graph.node_updates import NodeUpdates, apply_node_updates
from agcn_core.graph.schema import Schema
from agcn_core.graph.tombstones import Tombstones
from agcn_core.tables.duplicates import DuplicateDetector
from agcn_core.tables.event_archive import ArchiveReader
from agcn_core.tables.row_batches import TextColumn, logger
from agcn_core.tables.table_reader import TableRows, group_edge_tables, read_table_rows


def read_edges(
    config: Config, until: int | None = None, labels: bool = False, tombstones: Tombstones | None = None
) -> Iterator[EdgeBatch]:
    """Read each edge type's rows in the order of its files and its archive, once for each event id. No batch is empty.

    The batches of edge types that share their files alternate.

    Args:
        config: The configuration that names the files.
        until: If given, only rows strictly before this time are read.
        labels: Whether to fill `EdgeBatch.labels`.
        tombstones: If given, the rows that they cover are dropped, and counted in `tombstones.dropped_edge_count`.

    Raises:
        AgcnError: If a file is missing or malformed, or a table has no usable row.
    """
    for tables in group_edge_tables(config):
        detectors, duplicate_counts = {name: DuplicateDetector(name) for name in tables}, Counter[str]()
        for name, batch in _read_files_and_archives(config, tables, until, labels):
            # Deletions come first: a deleted event's id may be used again in the node's new history.
            if tombstones is not None:
                is_deleted = tombstones.find_deleted_edges(batch.source, batch.target, batch.time, batch.log_positions)
                tombstones.dropped_edge_count += int(is_deleted.sum())
                batch = batch.drop_rows(is_deleted)
            is_duplicate = detectors[name].find_duplicates(batch)
            duplicate_counts[tables[name].file or name] += int(is_duplicate.sum())
            if not is_duplicate.all():
                yield batch.drop_rows(is_duplicate)
        for label, count in duplicate_counts.items():
            if count:
                logger.info("%s: %s rows repeat an earlier row's event, and count once.", label, f"{count:,}")


def _read_files_and_archives(
    config: Config, tables: Mapping[str, EdgeTable], until: int | None, labels: bool
) -> Iterator[tuple[str, EdgeBatch]]:
    schema, archives = Schema.from_config(config), {name: ArchiveReader(config, name) for name in tables}
    for rows in read_table_rows(config, tables, until):
        batch = _build_edge_batch(schema, tables[rows.name], rows, labels)
        archives[rows.name].add_file_rows(batch)
        yield rows.name, batch
    for name, archive in archives.items():
        for batch in archive.read_batches(labels):
            yield name, batch if until is None else batch.drop_rows(batch.time >= until)


def _build_edge_batch(schema: Schema, table: EdgeTable, rows: TableRows, labels: bool) -> EdgeBatch:
    name, row_batch, fields = rows
    source, target = map(row_batch.get_texts, fields.ids)
    texts_by_code: dict[int, str] = {}
    return EdgeBatch(
        edge_type=schema.get_edge_type_index(name),
        source=source.hash_ids(table.source.type),
        target=target.hash_ids(table.target.type),
        time=rows.get_times(),
        values=row_batch.encode_attributes(
            schema.edge_attributes, fields.attributes, texts_by_code if labels else None
        ),
        source_ids=source.to_arrow(),
        target_ids=target.to_arrow(),
        event_ids=fields.event_id_or_hidden and row_batch.get_texts(fields.event_id_or_hidden).to_arrow(),
        labels=texts_by_code,
        log_positions=rows.get_log_positions(),
    )


def read_nodes(
    config: Config, until: int | None = None, labels: bool = False, tombstones: Tombstones | None = None
) -> Iterator[NodeBatch]:
    """Read each node type's rows in the order of its files.

    Args:
        config: The configuration that names the files.
        until: If given, only rows strictly before this time are read.
        labels: Whether to fill `NodeBatch.labels`.
        tombstones: If given, the rows that they cover are dropped.

    Raises:
        AgcnError: If a file is missing or malformed, or a table has no usable row.
    """
    schema = Schema.from_config(config)
    for name, table in sorted(config.nodes.items()):
        for rows in read_table_rows(config, {name: table}, until):
            _, row_batch, fields = rows
            times = rows.get_times()
            ids = row_batch.get_texts(fields.ids[0])
            texts_by_code: dict[int, str] = {}
            contents: dict[str, TextColumn] = {}
            values = row_batch.encode_attributes(
                schema.node_attributes, fields.attributes, texts_by_code if labels else None, contents
            )
            texts = np.full((len(times), len(schema.node_content_columns)), "", np.object_)
            for index, column in enumerate(schema.node_content_columns):
                if content := contents.get(schema.node_attributes[column].name):
                    texts[:, index] = content.distinct.to_numpy(zero_copy_only=False)[content.indices]
            versions = NodeVersions(
                node=ids.hash_ids(name),
                type=np.full(len(times), schema.types.index(name), np.uint8),
                time=times,
                values=values,
                texts=texts,
                hidden=row_batch.get_array(fields.event_id_or_hidden)
                if fields.event_id_or_hidden
                else np.zeros(len(times), np.bool_),
            )
            batch = NodeBatch(versions, ids.to_arrow(), texts_by_code)
            yield batch if tombstones is None else batch.drop_rows(tombstones.find_deleted_rows(versions.node, times))


def read_graph(
    config: Config, until: int | None = None, tombstones: Tombstones | None = None, updates: NodeUpdates | None = None
) -> Graph:
    """Build the in-memory graph from all edge and node tables.

    Args:
        config: The configuration that names the files.
        until: If given, only rows strictly before this time are read.
        tombstones: If given, the rows that they cover are dropped.
        updates: If given, these attributes replace those of the node tables.

    Raises:
        AgcnError: If a file is missing or malformed, or a table has no usable row.
    """
    schema = Schema.from_config(config)
    context = {name for scenario in config.scenarios.values() for name in scenario.context}
    context_columns = [
        column for column in schema.edge_content_columns if schema.edge_attributes[column].name in context
    ]
    rows, token_rows = list[AdjacencyRows](), []
    for batch in read_edges(config, until, labels=bool(context_columns), tombstones=tombstones):
        rows += batch.build_rows()
        for column in context_columns:
            codes = np.unique(batch.values[:, column])
            texts = [batch.labels.get(code, "") for code in codes.tolist()]
            token_rows.append(
                np.column_stack([codes, encode_context_tokens(schema.edge_attributes[column].kind, texts)])
            )
    versions = [batch.versions for batch in read_nodes(config, until, tombstones=tombstones)]
    graph = build_graph(schema, rows, apply_node_updates(schema, versions, updates) if updates else versions)
    pa.default_memory_pool().release_unused()  # Arrow would keep about 50 bytes for each edge while a model trains.
    context_tokens = np.concatenate([graph.context_tokens, *token_rows])
    return graph._replace(context_tokens=context_tokens[np.unique(context_tokens[:, 0], return_index=True)[1]])
