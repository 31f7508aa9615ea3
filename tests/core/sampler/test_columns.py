"""Every column of every network input, compared with the reference sampler on graphs that have every feature."""

import math
from collections import defaultdict
from functools import cache

import numpy as np
import pytest

from agcn_core.config.model import TASK_TYPES, SamplerSettings
from agcn_core.sampler.sampler import Sampler
from support.reference_sampler.cases import (
    DENSE_SHAPE,
    ITEM_VECTORS,
    NOW,
    SPARSE_SHAPES,
    TOKENS,
    Case,
    build_snapshot,
    build_spec,
    build_vocabulary,
    encode_query,
    generate_log,
    list_queries,
)
from support.reference_sampler.inputs import ReferenceInputs, assert_inputs_match
from support.reference_sampler.neighbourhood import Neighbourhood
from support.reference_sampler.transforms import log2p

SPARSE_SETTINGS = {
    "1-hop": SamplerSettings(history=6, walks=9, paths=5),
    "2-hop": SamplerSettings(history=3, hops=2),
}
CASES = {
    f"{task}-{shape_name}-{settings_name}": Case(task, shape, cap=12, settings=settings)
    for task in TASK_TYPES
    for shape_name, shape in SPARSE_SHAPES.items()
    for settings_name, settings in SPARSE_SETTINGS.items()
} | {f"{task}-dense": Case(task, DENSE_SHAPE, cap=1024, settings=SamplerSettings()) for task in TASK_TYPES}


def build_sampler(case):
    spec = build_spec(case)
    return Sampler(spec, build_vocabulary(spec.graph))


@cache
def check_case(case_name):
    """Compare a case's inputs with the reference. Return, by input, the checked columns and the non-zero columns."""
    case = CASES[case_name]
    log, sampler = generate_log(case.shape), build_sampler(case)
    checked_names, non_zero_names = defaultdict(set), defaultdict(set)
    for source, targets, cutoff, context in list_queries(case):
        inputs = sampler.sample(log.graph, encode_query(log.schema, source, targets, cutoff, context))
        for pair_index, target in enumerate(targets):
            pair = Neighbourhood(build_snapshot(case.shape, cutoff, case.cap), sampler.spec, source, target)
            expected = ReferenceInputs(pair, cutoff or NOW, context, TOKENS, ITEM_VECTORS)
            assert_inputs_match(inputs, pair_index, sampler.layout, expected, label=(source, target, cutoff))
            for input_name, rows in expected.rows.items():
                checked_names[input_name].update(*rows)
                non_zero_names[input_name].update(name for row in rows for name, value in row.items() if value)
    return checked_names, non_zero_names


@pytest.mark.parametrize("case_name", CASES)
def test_sample_matches_reference_in_every_column(case_name):
    checked_names, _ = check_case(case_name)
    layout = build_sampler(CASES[case_name]).layout
    assert checked_names == {input_name: set(names) for input_name, names in layout.names.items()}


def test_reference_cases_make_every_reachable_column_non_zero():
    layout = build_sampler(CASES["u2u-dense"]).layout
    zero_columns = {(input_name, name) for input_name, names in layout.names.items() for name in names}
    for case_name in CASES:
        _, non_zero_names = check_case(case_name)
        zero_columns -= {(input_name, name) for input_name, names in non_zero_names.items() for name in names}
    # The layout has these columns, but no input can set them.
    assert zero_columns == {
        ("pair", "context.query.value"),  # A category has no numeric value.
        ("pair_tokens", "context.dwell"),  # A number has no token.
        ("pair", "repeat_row_types.buy<"),  # No task has an item as the source and a user as the target.
        ("pair", "repeat_row_types.click<"),
    }


def test_reference_log2p_approximates_log2():
    values = [*range(300), *np.geomspace(1e-3, 1e9, 1000)]
    assert [log2p(value) for value in values] == pytest.approx([math.log2(1 + value) for value in values], abs=0.008)
