"""A compiled `filter`: conditions on node attributes, all of which must hold."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agcn_core.arrays import Int32Array, Int64Array
from agcn_core.config.base import Scalar
from agcn_core.config.rules import Condition, Filter
from agcn_core.config.tables import AttributeType
from agcn_core.errors import FieldError
from agcn_core.graph.adjacency import NOT_FOUND, Graph, locate_tokens
from agcn_core.graph.content import hash_tags
from agcn_core.graph.encoding import MISSING_VALUE, encode_categories, encode_numbers, format_category
from agcn_core.graph.schema import Schema
from agcn_core.jit.decorators import inline, kernel
from agcn_core.jit.intrinsics import to_int64

Mask = NDArray[np.bool_]


class Check(NamedTuple):
    """One test of one attribute. A node without tags has the code MISSING_VALUE, as one without a value does."""

    column: int  # In `Schema.node_attributes`.
    content_index: int  # For tags, the index in `Schema.node_content_columns`; otherwise NOT_FOUND.
    codes: Int32Array  # Sorted codes, of which the node must have one. If `is_range`, the codes of the two bounds.
    is_negated: bool = False
    is_range: bool = False


class AttributePredicate(NamedTuple):
    checks: list[Check]

    def __call__(self, graph: Graph, slots: Int64Array) -> Mask:
        """Evaluate the filter on the latest attributes of nodes.

        Args:
            graph: Holds the nodes.
            slots: The slot of each node. NOT_FOUND stands for a node without attributes.

        Returns:
            A mask that is true for each node that passes.
        """
        return self.restrict_mask(graph, slots, np.ones(len(slots), np.bool_))

    def restrict_mask(self, graph: Graph, slots: Int64Array, mask: Mask) -> Mask:
        """Clear `mask` in place for each node that fails, and return it."""
        for check in self.checks:
            _check_nodes(graph, slots, check, mask)
        return mask


@inline
def get_latest_version(graph: Graph, slot: int) -> int:
    """Return the latest version of the node in `slot`. Either may be NOT_FOUND."""
    if slot != NOT_FOUND and graph.nodes[slot].version_end > graph.nodes[slot].version_start:
        return to_int64(graph.nodes[slot].version_end) - 1
    return NOT_FOUND


@inline
def _matches(check: Check, code: int) -> bool:
    if check.is_range:
        low, high = np.int32(check.codes[0]).view(np.float32), np.int32(check.codes[1]).view(np.float32)
        number = np.int32(code).view(np.float32)
        return bool((code != MISSING_VALUE) & (low <= number) & (number <= high))
    start, count = 0, len(check.codes)
    while count > 1:
        start += (count >> 1) * (check.codes[start + (count >> 1)] <= code)
        count -= count >> 1
    return bool(count == 1 and check.codes[start] == code)


@kernel
def _check_nodes(graph: Graph, slots: Int64Array, check: Check, mask: Mask) -> None:
    for index, slot in enumerate(slots):
        is_match = _matches(check, MISSING_VALUE)
        version = get_latest_version(graph, slot)
        if version != NOT_FOUND:
            if check.content_index == NOT_FOUND:
                is_match = _matches(check, graph.version_values[version, check.column])
            else:
                tokens = graph.tokens[locate_tokens(graph, version, check.content_index)]
                is_match &= len(tokens) == 0
                for token in tokens:
                    is_match |= _matches(check, token)
        mask[index] &= is_match != check.is_negated


@kernel
def check_codes(codes: Int32Array, check: Check, mask: Mask) -> None:
    """Clear `mask` for each of one attribute's `codes` that fails `check`."""
    for index in range(len(codes)):
        mask[index] &= _matches(check, codes[index]) != check.is_negated


def find_attribute_column(schema: Schema, name: str, field: str) -> int:
    """Return the index in `schema.node_attributes` of `name`, or raise a FieldError for `field`."""
    names = [attribute.name for attribute in schema.node_attributes]
    if name not in names:
        raise FieldError(field, f"no node has this attribute; there is {', '.join(names) or 'none'}")
    return names.index(name)


def find_matchable_columns(schema: Schema, name: str, field: str) -> tuple[int, int]:
    """Return `Check.column` and `Check.content_index` of `name`.

    Raises:
        FieldError: For `field`, if the attribute is unknown or is a text.
    """
    column = find_attribute_column(schema, name, field)
    if (attribute_type := schema.node_attributes[column].kind) == "text":
        raise FieldError(field, "is a text, and this needs a category, a number or tags")
    return column, schema.node_content_columns.index(column) if attribute_type == "tags" else NOT_FOUND


def compile_filter(schema: Schema, conditions: Filter, path: str = "filter") -> AttributePredicate:
    """Compile a filter against the schema.

    Args:
        schema: Declares the node attributes.
        conditions: The condition for each attribute name.
        path: The filter's field, for error messages.

    Returns:
        A predicate that requires all the conditions.

    Raises:
        FieldError: If an attribute is unknown, or a condition does not match its type.
    """
    checks = []
    for name, condition in conditions.items():
        checks += _build_checks(schema, name, condition, f"{path}.{name[:64]}")
    return AttributePredicate(checks)


def _build_checks(schema: Schema, name: str, condition: Condition, field: str) -> list[Check]:
    columns = find_matchable_columns(schema, name, field)
    attribute_type, checks = schema.node_attributes[columns[0]].kind, []
    if "among" in condition.model_fields_set:
        checks.append(Check(*columns, _encode_sorted(condition.among, attribute_type, field)))
    if condition.without:
        checks.append(Check(*columns, _encode_sorted(condition.without, attribute_type, f"{field}.not"), True))
    if condition.min is not None or condition.max is not None:
        if attribute_type != "number":
            raise FieldError(field, f"is a {attribute_type}, and min and max need a number")
        checks.append(Check(*columns, _encode_bounds(condition.min, condition.max), is_range=True))
    return checks


@lru_cache(maxsize=1024)
def _encode_bounds(low: float | None, high: float | None) -> Int32Array:
    """Round the bounds as stored numbers are, so that a price of 9.99 is at most 9.99."""
    return encode_numbers(np.array([-np.inf if low is None else low, np.inf if high is None else high]))


def _encode_sorted(values: list[Scalar], attribute_type: AttributeType, field: str) -> Int32Array:
    if attribute_type != "number":
        codes = (hash_tags if attribute_type == "tags" else encode_categories)(map(format_category, values))
        codes.sort()
        return codes
    try:
        return np.sort(encode_numbers(np.array([np.nan if value is None else float(value) for value in values])))
    except (ValueError, OverflowError):
        raise FieldError(field, "must be a number") from None
