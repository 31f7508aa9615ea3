"""Values as they are written in a generated `agcn.yaml`."""

import re
import sys
from typing import NamedTuple

import yaml


def format_yaml(value: str | tuple[str, ...]) -> str:
    """Return one line of YAML that parses back to `value`."""
    if isinstance(value, tuple):
        return f"[{', '.join(map(format_yaml, value))}]"
    if re.fullmatch(r"[\w./][\w./ >-]*(?<! )", value) and value.lower() != "null":
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=sys.maxsize).strip()


class ConfigFragment(NamedTuple):
    lines: list[str]  # Of YAML.
    notes: list[str]
