"""Converting the arguments of the Python API to a configuration, a graph and training pairs."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from agcn_core.config.root import INPUT_RANK, Config, Scenario
from agcn_core.errors import AgcnError
from agcn_core.graph.adjacency import Graph
from agcn_core.graph.batches import Pairs
from agcn_core.graph.node_updates import NodeUpdates
from agcn_core.graph.schema import Schema
from agcn_core.graph.tombstones import Tombstones
from agcn_core.scorers.factory import BUILT_IN_SCORERS
from agcn_core.tables.graph_reader import read_graph
from agcn_core.tables.pairs_reader import open_pairs
from agcn_core.tables.writer import write_table
from agcn_core.time_parsing import parse_time
from agcn_core.timestamps import NO_TIMESTAMP

Table = Any
Time = str | float | datetime


def parse_until(config: Config, until: Time | None) -> int | None:
    """Return `until` in Unix milliseconds. Raises AgcnError if it is invalid, or the edges have no timestamps."""
    if until is not None and not Schema.from_config(config).has_timestamps:
        raise AgcnError('--until needs edges with times, and no edge type has "time".')
    return None if until is None else parse_time(until)


def resolve_model_name(model: str | Path | None) -> str | None:
    """Return a built-in scorer's name unchanged, and a model directory as an absolute path.

    A directory that a caller names is relative to the working directory, and not to the configuration file.
    """
    if model is None:
        return None
    return str(model if model in BUILT_IN_SCORERS else Path(model).absolute())


def read_input_graph(
    config: Config,
    edges: Mapping[str, Table] | None,
    until: int | None = None,
    tombstones: Tombstones | None = None,
    updates: NodeUpdates | None = None,
) -> Graph:
    """Call `read_graph`, with `edges` in place of the configured files of those edge types."""
    with override_edge_files(config, edges or {}) as loaded_config:
        return read_graph(loaded_config, until, tombstones, updates)


def read_store_changes(config: Config) -> tuple[Tombstones | None, NodeUpdates | None]:
    """Return the store's deletions and node updates. Raises AgcnError if the store cannot be read."""
    from agcn_service.store.errors import StoreError
    from agcn_service.store.node_changes import read_node_changes

    try:
        return read_node_changes(config)
    except StoreError as error:
        raise AgcnError(
            f"Training leaves out deleted users, and cannot read them from the store. {str(error).rstrip('.')}. "
            "If the files hold no deleted user, pass --ignore-deletions."
        ) from None


@contextmanager
def override_edge_files(config: Config, edges: Mapping[str, Table]) -> Iterator[Config]:
    """Yield a copy of `config` that reads `edges` in place of its files. Dataframes go to temporary files."""
    tables = dict(config.edges)
    with tempfile.TemporaryDirectory() as temp_directory:
        for name, table in edges.items():
            if name not in tables:
                raise AgcnError(
                    f'There is no edge type "{name}"; the configured types are {", ".join(sorted(tables))}.'
                )
            if isinstance(table, str | Path):
                file = Path(table).absolute()
            else:
                file = Path(temp_directory, f"{name}.parquet")
                write_table(pa.table(table), file)
            tables[name] = tables[name].model_copy(update={"file": str(file)})
        yield config.model_copy(update={"edges": tables})


def read_training_pairs(
    config: Config, scenario: Scenario, pairs: Table, until: int | None, tombstones: Tombstones | None = None
) -> Pairs:
    """Read the labelled pairs before `until`, without those that `tombstones` cover."""
    from agcn_export.datasets import select_training_pairs

    with open_pairs(config, scenario, pairs) as table:
        remaining = table.pairs
        if tombstones is not None:
            times = np.full(len(remaining.source), NO_TIMESTAMP) if remaining.at is None else remaining.at
            remaining = remaining.take_rows(
                np.flatnonzero(~tombstones.find_deleted_edges(remaining.source, remaining.target, times, None))
            )
        return select_training_pairs(remaining, Schema.from_config(config).has_timestamps, until)


def fill_input_ranks(scenario: Scenario, pairs: Pairs) -> Pairs:
    """If `input_rank` has no value, number the rows of each `case`, or else of each source and time, from 1."""
    if INPUT_RANK not in scenario.candidate_features or pairs.features is None:
        return pairs
    features, column = pairs.features.copy(), sorted(scenario.candidate_features).index(INPUT_RANK)
    if np.isnan(features[:, column]).all():
        keys = [key for key in ([pairs.source, pairs.at] if pairs.case is None else [pairs.case]) if key is not None]
        order = np.lexsort(keys)
        is_first = np.append(True, np.any([np.diff(key[order]) != 0 for key in keys], axis=0))
        indices = np.arange(len(order))
        features[order, column] = 1 + indices - np.maximum.accumulate(indices * is_first)
    return pairs._replace(features=features)
