"""A check of a JSON body's shape against its model's schema, before the body is parsed.

pydantic builds the whole document, and copies parts of it into each error, before it applies any limit: up to 160
times the body's size. This scan allocates nothing per value, so what passes it is no larger than a valid request.
Syntax and the types of scalars are left to pydantic.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import BaseModel

from agcn_core.config.base import MAX_ATTRIBUTES, MAX_TEXT_LENGTH
from agcn_core.errors import FieldError
from agcn_core.jit.decorators import inline, kernel
from agcn_service.schemas import MAX_EVENTS
from agcn_service.validation_errors import format_field_path

MAX_NUMBER_LENGTH = 400  # The largest double has 309 digits. Parsing an integer takes quadratic time.
_MAX_CHARACTER_BYTES = 12  # An escaped surrogate pair.
_MAX_DEPTH = 16
_ATTRIBUTES_DEPTH = 4  # The body, its array, an entry and its attributes.
# A model allows more per entry, but a configuration does not, so only a batch with tags can exceed this.
MAX_TOTAL_ATTRIBUTES = MAX_EVENTS * MAX_ATTRIBUTES

JsonSchema = dict[str, Any]
Int64Matrix = NDArray[np.int64]

# A rule describes the values allowed at one position. A limit of _FORBIDDEN excludes that type of container.
_RULE_SIZE = 7
_MAX_ITEMS, _ITEM_RULE, _MAX_KEYS, _VALUE_RULE, _FIELDS_START, _FIELDS_END, _MAX_LENGTH = range(_RULE_SIZE)
_FORBIDDEN = -1
# A stack frame describes one open container. _KEY_START is _IN_ARRAY for an array.
_FRAME_SIZE = 5
_RULE, _COUNT, _SEEN_FIELDS, _KEY_START, _KEY_END = range(_FRAME_SIZE)
_IN_ARRAY = -1
# A field is a row of the hash of its name and the rule of its value.
_FIELD_HASH, _FIELD_RULE = range(2)
# The results of a scan.
_VALID, _UNEXPECTED_ARRAY, _UNEXPECTED_OBJECT, _UNKNOWN_KEY, _DUPLICATE_KEY = range(5)
_TOO_MANY_ITEMS, _TOO_MANY_KEYS, _TOO_MANY_ATTRIBUTES, _LONG_STRING, _LONG_NUMBER = range(5, 10)
_MESSAGES = {
    _UNEXPECTED_ARRAY: "must not be an array",
    _UNEXPECTED_OBJECT: "must not be an object",
    _TOO_MANY_ITEMS: "must have at most {limit} items",
    _TOO_MANY_KEYS: "must have at most {limit} keys",
    _TOO_MANY_ATTRIBUTES: f"must have at most {MAX_TOTAL_ATTRIBUTES} attributes and tags in total",
    _UNKNOWN_KEY: "Extra inputs are not permitted",
    _DUPLICATE_KEY: "must not be repeated",
    _LONG_STRING: "must have at most {limit} characters",
    _LONG_NUMBER: f"must be a number of at most {MAX_NUMBER_LENGTH} characters",
}
_QUOTE, _BACKSLASH, _UNICODE_ESCAPE = b'"\\u'
_COMMA, _COLON, _SPACE = b",: "
_OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"


class BodyShape:
    """The nesting, field names and container sizes that `model` allows."""

    def __init__(self, model: type[BaseModel]) -> None:
        schema = model.model_json_schema()
        self._definitions: dict[str, JsonSchema] = schema.get("$defs", {})
        rules: list[list[int]] = []
        fields: list[tuple[int, int]] = []
        self._add_rule(schema, rules, fields, depth=0)
        self._rules = np.array(rules, np.int64)
        self._fields = np.array(fields, np.int64)
        self.validate(b"{}")  # Compiles the kernel before the first request.

    def validate(self, body: bytes) -> None:
        """Raise `FieldError` at the first value of `body` that exceeds the shape."""
        stack = np.zeros((_MAX_DEPTH, _FRAME_SIZE), np.int64)
        body_bytes = np.frombuffer(body, np.uint8)
        violation, depth = _scan_body(body_bytes, self._rules, self._fields, stack, MAX_TOTAL_ATTRIBUTES)
        if violation != _VALID:
            message = _MESSAGES[violation].format(limit=stack[depth, _COUNT] - 1)
            raise FieldError(_build_field_path(body, stack[:depth], violation), message)

    def _iterate_variants(self, schema: JsonSchema) -> Iterator[JsonSchema]:
        if "$ref" in schema:
            schema = self._definitions[schema["$ref"].rpartition("/")[2]]
        yield schema
        for variant in schema.get("anyOf", ()):
            yield from self._iterate_variants(variant)

    def _add_rule(self, schema: JsonSchema, rules: list[list[int]], fields: list[tuple[int, int]], depth: int) -> int:
        """Append the rules of `schema` and return the index of its own. Every container must declare a maximum size."""
        assert depth < _MAX_DEPTH
        index = len(rules)
        rule = [0] * _RULE_SIZE
        rule[_MAX_ITEMS] = rule[_MAX_KEYS] = _FORBIDDEN
        rule[_MAX_LENGTH] = MAX_TEXT_LENGTH
        rules.append(rule)
        for variant in self._iterate_variants(schema):
            rule[_MAX_LENGTH] = max(rule[_MAX_LENGTH], variant.get("maxLength", 0))
            if variant.get("type") == "array":
                rule[_MAX_ITEMS] = variant["maxItems"]
                rule[_ITEM_RULE] = self._add_rule(variant["items"], rules, fields, depth + 1)
            elif "properties" in variant:
                own_fields = []
                for name, field_schema in variant["properties"].items():
                    name_hash = _hash_key(np.frombuffer(name.encode(), np.uint8), 0, len(name))
                    own_fields.append((name_hash, self._add_rule(field_schema, rules, fields, depth + 1)))
                rule[_MAX_KEYS] = len(own_fields)
                rule[_FIELDS_START] = len(fields)
                fields += own_fields
                rule[_FIELDS_END] = len(fields)
            elif variant.get("type") == "object":
                rule[_MAX_KEYS] = variant["maxProperties"]
                rule[_VALUE_RULE] = self._add_rule(variant["additionalProperties"], rules, fields, depth + 1)
        return index


def _build_field_path(body: bytes, stack: Int64Matrix, violation: int) -> str:
    """The `field` that pydantic would report for the current value of the innermost frame."""
    location: list[int | str] = []
    with suppress(orjson.JSONDecodeError):  # A malformed key ends the path.
        for _, count, _, key_start, key_end in stack.tolist():
            location.append(count - 1 if key_start == _IN_ARRAY else orjson.loads(body[key_start:key_end]))
    match location:
        case ["exclude_seen", *_]:  # pydantic reports the union's first member, a boolean.
            del location[1:]
        case ["filter", _] | ["filter", _, int()]:  # A bare value or list is shorthand for `in`.
            location.insert(2, "in")
    match location:
        case ["filter", _, "in" | "not"] if violation in (_UNEXPECTED_OBJECT, _LONG_STRING, _LONG_NUMBER):
            location.append(0)  # A bare value is shorthand for a list of one.
    return format_field_path(tuple(location))


@kernel
def _hash_key(body: NDArray[np.uint8], start: int, end: int) -> int:
    """A hash of `body[start:end]` with \\u escapes decoded. pydantic still rejects an unknown key that collides."""
    digest = 0
    while start < end:
        code = np.int64(body[start])
        start += 1
        if code == _BACKSLASH and start + 5 <= end and body[start] == _UNICODE_ESCAPE:
            code = np.int64(0)
            for offset in range(start + 1, start + 5):
                code = 16 * code + (body[offset] & 15) + 9 * (body[offset] >> 6)
            start += 5
        digest = (digest * 131 + int(code)) & 0xFFFF_FFFF_FFFF
    return digest


@inline
def _is_delimiter(byte: int) -> bool:
    return byte <= _SPACE or byte in (_COMMA, _COLON, _CLOSE_ARRAY, _CLOSE_OBJECT)


@kernel
def _scan_body(
    body: NDArray[np.uint8], rules: Int64Matrix, fields: Int64Matrix, stack: Int64Matrix, max_attributes: int
) -> tuple[int, int]:
    """Return the first violation, and the number of frames of `stack` that form its path."""
    offset = depth = attribute_count = 0
    rule = 0  # The rule of the next value.
    expects_key = False
    while offset < len(body):
        start = offset
        byte = body[offset]
        offset += 1
        if _is_delimiter(byte):
            if byte in (_CLOSE_ARRAY, _CLOSE_OBJECT):
                depth -= 1
                if depth <= 0:
                    break
            elif byte == _COMMA and depth > 0:
                expects_key = stack[depth - 1, _KEY_START] != _IN_ARRAY
            continue
        if byte == _QUOTE:
            while offset < len(body) and body[offset] != _QUOTE:
                offset += 2 if body[offset] == _BACKSLASH else 1
            if offset >= len(body):
                break
            offset += 1
        if depth > 0:
            top = depth - 1
            parent = stack[top, _RULE]
            if stack[top, _KEY_START] == _IN_ARRAY:
                stack[top, _COUNT] += 1
                if stack[top, _COUNT] > rules[parent, _MAX_ITEMS]:
                    return _TOO_MANY_ITEMS, top
                attribute_count += depth > _ATTRIBUTES_DEPTH  # A tag counts as an attribute.
                if attribute_count > max_attributes:
                    return _TOO_MANY_ATTRIBUTES, 1
                rule = rules[parent, _ITEM_RULE]
                expects_key = False
            elif expects_key:
                if byte != _QUOTE:
                    break
                stack[top, _COUNT] += 1
                stack[top, _KEY_START], stack[top, _KEY_END] = start, offset
                rule = rules[parent, _VALUE_RULE]
                expects_key = False
                first_field, end_field = rules[parent, _FIELDS_START], rules[parent, _FIELDS_END]
                if first_field < end_field:
                    digest = _hash_key(body, start + 1, min(offset - 1, start + MAX_TEXT_LENGTH))
                    field = first_field
                    while field < end_field and fields[field, _FIELD_HASH] != digest:
                        field += 1
                    if field == end_field:
                        return _UNKNOWN_KEY, depth
                    if stack[top, _SEEN_FIELDS] & (1 << (field - first_field)):
                        return _DUPLICATE_KEY, depth
                    stack[top, _SEEN_FIELDS] |= 1 << (field - first_field)
                    rule = fields[field, _FIELD_RULE]
                else:
                    attribute_count += 1
                    if stack[top, _COUNT] > rules[parent, _MAX_KEYS]:
                        return _TOO_MANY_KEYS, top
                    if attribute_count > max_attributes:
                        return _TOO_MANY_ATTRIBUTES, 1
        if byte == _QUOTE:
            if offset - start - 2 > _MAX_CHARACTER_BYTES * rules[rule, _MAX_LENGTH]:
                stack[depth, _COUNT] = rules[rule, _MAX_LENGTH] + 1
                return _LONG_STRING, depth
        elif byte in (_OPEN_ARRAY, _OPEN_OBJECT):
            expects_key = byte == _OPEN_OBJECT
            if rules[rule, _MAX_KEYS if expects_key else _MAX_ITEMS] == _FORBIDDEN:
                return (_UNEXPECTED_OBJECT if expects_key else _UNEXPECTED_ARRAY), depth
            stack[depth, _RULE] = rule
            stack[depth, _COUNT] = stack[depth, _SEEN_FIELDS] = 0
            stack[depth, _KEY_START] = 0 if expects_key else _IN_ARRAY
            depth += 1
            if depth == len(stack):  # Only malformed JSON, such as values without commas, nests beyond the rules.
                break
        else:
            while offset < len(body) and not _is_delimiter(body[offset]):
                offset += 1
            if offset - start > MAX_NUMBER_LENGTH:
                return _LONG_NUMBER, depth
    return _VALID, 0
