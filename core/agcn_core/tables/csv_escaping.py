"""Escaping of text that a spreadsheet would run as a formula: writing adds an apostrophe, and reading removes it."""

import pyarrow as pa
import pyarrow.compute as pc

# Existing leading apostrophes are part of the match, so that unescaping is the exact inverse of escaping.
_FORMULA_PATTERN = r"^'*([\t\r]|\s*[=@+-])"
# Signed numbers, plain words, phone numbers and base64 cannot call a function.
_HARMLESS_PATTERN = r"^'*[+-]([\w.]*|[\d.,]+([eE][+-]?\d+)?|\d[\d ]*|[\w+/-]{7,}={0,2})$"


def _is_formula(texts: pa.Array) -> pa.Array:
    return pc.and_not(
        pc.match_substring_regex(texts, _FORMULA_PATTERN), pc.match_substring_regex(texts, _HARMLESS_PATTERN)
    )


def escape_formulas(texts: pa.Array) -> pa.Array:
    return pc.if_else(_is_formula(texts), pc.utf8_replace_slice(texts, 0, 0, "'"), texts)


def unescape_formulas(texts: pa.Array) -> pa.Array:
    has_apostrophe = pc.starts_with(texts, "'")
    if not pc.any(has_apostrophe).as_py():
        return texts
    return pc.if_else(pc.and_(has_apostrophe, _is_formula(texts)), pc.utf8_slice_codeunits(texts, 1), texts)
