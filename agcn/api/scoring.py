"""Scoring pairs and making lists, without a running service."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from agcn.inputs import (
    Table,
    fill_input_ranks,
    read_input_graph,
    resolve_model_name,
)
from agcn_core.background import run_outside_event_loop
from agcn_core.config.loader import ConfigSource, resolve_config
from agcn_core.scorers.batch_scoring import score_pairs
from agcn_core.scorers.factory import open_scorer
from agcn_core.tables.pairs_reader import open_pairs


def score(
    scenario: str,
    pairs: Table,
    *,
    config: ConfigSource = "agcn.yaml",
    edges: Mapping[str, Table] | None = None,
    model: str | Path | None = None,
) -> pa.Table:
    """Score pairs on the graph of the edge files. It needs no store.

    Args:
        scenario: The name of the scenario.
        pairs: A table with the columns `source` and `target`, and optionally `at`, the scenario's context and
            its candidate features. Without values, `input_rank` is the order of the rows in each list.
        config: The path of an `agcn.yaml`, or its contents as a dict.
        edges: Tables to use in place of the configured files, by edge type.
        model: A built-in scorer or a model directory, in place of the scenario's.

    Returns:
        The rows of `pairs`, in order, with the added column `score`. It is null in rows that lack an id.

    Raises:
        AgcnError: If the configuration, a table or the model is invalid.
    """
    loaded_config = resolve_config(config)
    scenario_config = loaded_config.get_scenario(scenario)
    scorer = open_scorer(loaded_config, scenario_config, resolve_model_name(model))
    with open_pairs(loaded_config, scenario_config, pairs) as table:
        ranked_pairs = fill_input_ranks(scenario_config, table.pairs)
        return table.append_scores(score_pairs(scorer, read_input_graph(loaded_config, edges), ranked_pairs))


def recommend(
    scenario: str,
    sources: Table,
    *,
    config: ConfigSource = "agcn.yaml",
    top_k: int = 10,
    model: str | Path | None = None,
    **request: Any,
) -> pa.Table:
    """Recommend for each source, from the graph in the store. It needs no running service.

    Args:
        scenario: The name of the scenario.
        sources: A table with the column `source`, or a list of ids.
        config: The path of an `agcn.yaml`, or its contents as a dict.
        top_k: The maximum length of each list.
        model: A built-in scorer or a model directory, in place of the scenario's and its experiments'.
        **request: Fields of `/v1/recommend` for every list, such as `filter`, `max_per` or `fields`.

    Returns:
        The columns `source`, `rank`, `target` and `score`. With `request`, also `origin` and its `fields`.

    Raises:
        AgcnError: If the configuration, `sources`, `request` or the model is invalid, or the store is unavailable.
    """
    from agcn.store_access import open_loaded_store
    from agcn_service.jobs.batch_recommend import recommend_table

    table = pa.table({"source": sources}) if isinstance(sources, list | tuple) else sources
    request_json = orjson.dumps(request, option=orjson.OPT_SERIALIZE_NUMPY)

    def run_job() -> pa.Table:
        with open_loaded_store(config) as (loaded_config, url):
            return recommend_table(loaded_config, url, scenario, table, top_k, resolve_model_name(model), request_json)

    return run_outside_event_loop(run_job)
