"""Loads a `Config` from `agcn.yaml` and the environment, and reports each error as one line."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from agcn_core.config.root import Config
from agcn_core.config.tables import FileFormat
from agcn_core.errors import AgcnError

ConfigSource = str | Path | Mapping[str, Any] | Config

_ENVIRONMENT_PREFIX = "AGCN_"
_MERGE_TAG = "tag:yaml.org,2002:merge"
_NULL_TAG = "tag:yaml.org,2002:null"


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as strings, so that a column may be named `no` or `007`, and rejects duplicate keys."""

    yaml_implicit_resolvers = {
        first_character: [resolver for resolver in resolvers if resolver[0] in (_MERGE_TAG, _NULL_TAG)]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(problem=f'the key "{key.value}" appears twice', problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return node


def load_config(file: Path) -> Config:
    """Read a configuration file, and apply the overrides in `AGCN_*` environment variables.

    Args:
        file: The path of the YAML file. Paths in the configuration are relative to its directory.

    Returns:
        The validated configuration.

    Raises:
        AgcnError: If the file cannot be read or parsed, or a setting is invalid.
    """
    try:
        data = _parse_yaml(file.read_bytes(), str(file))
    except FileNotFoundError:
        raise AgcnError(f"There is no {file}. Write one with agcn init, or name another with --config.") from None
    except OSError as error:
        raise AgcnError(f"Cannot read {file}: {error.strerror}.") from None
    if not isinstance(data, dict):
        raise AgcnError(f'{file} must hold sections, such as "edges:" and "scenarios:".')
    variables = {}
    for variable, text in sorted(os.environ.items()):
        if variable.startswith(_ENVIRONMENT_PREFIX) and text and (path := _resolve_variable(variable, data)):
            # Only a list or a mapping is parsed as YAML: a URL or a SQL condition is used verbatim.
            data = _copy_with_value(data, path, _parse_yaml(text, variable) if text[0] in "[{" else text)
            variables[path] = variable
    return _validate_config(data, file, variables)


def parse_config(data: Mapping[str, Any], file: Path) -> Config:
    """Validate settings that are already in memory, without environment overrides.

    Args:
        data: The settings, structured like `agcn.yaml`.
        file: Paths in the configuration are relative to the directory of this file, which need not exist.

    Returns:
        The validated configuration.

    Raises:
        AgcnError: If a setting is invalid.
    """
    return _validate_config(data, file, {})


def resolve_config(config: ConfigSource) -> Config:
    """Load a configuration from a path, or parse it from a dict. A `Config` is returned unchanged."""
    if isinstance(config, Config):
        return config
    return parse_config(config, Path("agcn.yaml")) if isinstance(config, Mapping) else load_config(Path(config))


def parse_file_format(options: Mapping[str, Any]) -> FileFormat:
    """Build a `FileFormat` from the options of a command.

    Args:
        options: Values by `FileFormat` field name. None selects the default.

    Returns:
        The validated format.

    Raises:
        AgcnError: If a value is invalid. The message names the option.
    """
    try:
        return FileFormat.model_validate({name: value for name, value in options.items() if value is not None})
    except ValidationError as errors:
        raise AgcnError(f"--{_describe_error(errors.errors()[0])}") from None


def _parse_yaml(content: bytes | str, origin: str) -> Any:
    try:
        return yaml.load(content, _TextLoader)
    except yaml.MarkedYAMLError as error:
        # Not str(error), which quotes the line: it may hold a password.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise AgcnError(_sanitise_message(f"{origin}{line}: {error.problem}.")) from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise AgcnError(f"{origin} is not YAML text in UTF-8.") from None


def _resolve_variable(variable: str, data: Any) -> tuple[str, ...] | None:
    """Return the path of the setting that `variable` names, or None. It cannot add a scenario or a table."""
    path: tuple[str, ...] = ()
    for part in variable.removeprefix(_ENVIRONMENT_PREFIX).split("__"):
        data = data if isinstance(data, dict) else {}
        names = _get_section_keys(path) or data
        name = next((name for name in names if re.sub(r"\W", "_", str(name)).upper() == part.upper()), None)
        if name is None:
            return None
        path = (*path, name)
        data = data.get(name)
    return path


def _copy_with_value(data: Any, path: Sequence[str], value: Any) -> Any:
    # A copy, since a YAML alias makes two sections one object.
    section = data if isinstance(data, dict) else {}
    return {**section, path[0]: _copy_with_value(section.get(path[0]), path[1:], value)} if path else value


def _get_section_keys(path: Sequence[str | int]) -> list[str]:
    """Return the keys of the section at `path`, or an empty list where users choose the keys."""
    annotation: Any = Config
    for key in path:
        if get_origin(annotation) is dict:
            annotation = get_args(annotation)[1]
        elif key in getattr(annotation, "model_fields", ()):
            annotation = annotation.model_fields[key].annotation
        else:
            return []
    return list(annotation.model_fields) if isinstance(annotation, type) and issubclass(annotation, BaseModel) else []


def _drop_null_settings(data: Any, path: tuple[str, ...] = ()) -> Any:
    """Remove null settings, such as a section whose lines are all comments, so that their defaults apply."""
    if not isinstance(data, Mapping):
        return data
    fields = _get_section_keys(path)
    retained = {key: value for key, value in data.items() if value is not None or key not in fields}
    return {key: _drop_null_settings(value, (*path, key)) for key, value in retained.items()}


def _validate_config(data: Mapping[str, Any], file: Path, variables: Mapping[tuple[str, ...], str]) -> Config:
    try:
        return Config.model_validate(_drop_null_settings(data)).with_file(file)
    except RecursionError:
        raise AgcnError(f"{file}: an alias refers to its own section.") from None
    except ValidationError as errors:
        # Report an unknown key first: a misspelt key also causes a "missing" error.
        error = min(errors.errors(), key=lambda error: error["type"] != "extra_forbidden")
        origin = next((name for path, name in variables.items() if error["loc"][: len(path)] == path), file)
        raise AgcnError(_sanitise_message(f"{origin}: {_describe_error(error)}")) from None


def _describe_error(error: ErrorDetails) -> str:
    """Format a validation error without the invalid value, which may be a secret."""
    path = error["loc"]
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if error["type"] == "extra_forbidden":
        nearest = difflib.get_close_matches(str(path[-1]).lower(), _get_section_keys(path[:-1]), n=1, cutoff=0)
        message = f'unknown key "{path[-1]}"' + "".join(f'; the nearest is "{key}"' for key in nearest)
        path = path[:-1]
    elif error["type"] == "missing":
        message = f'the key "{path[-1]}" is missing'
        path = path[:-1]
    elif error["type"] in ("model_type", "dict_type"):
        message = f"should be a section, such as {{{next(iter(_get_section_keys(path)), 'name')}: ...}}"
    elif error["type"] == "tuple_type":
        message = "should be a list, such as [a, b]"
    elif path[-1:] == ("bool",):  # The first member of the union type of `exclude_seen`.
        message = "should be true, false or a list, such as [a, b]"
        path = path[:-1]
    elif path[-1:] == ("[key]",) and error["type"] == "string_pattern_mismatch":
        message = 'a name has at most 64 letters, digits, "_", "." and "-"'
        path = path[:-1]
    return f"{'.'.join(map(str, path))}: {message}." if path else f"{message}."


def _sanitise_message(message: str) -> str:
    """Collapse `message` to one line and redact URLs."""
    # Without a space after its colon, `url:redis://:password@host` is one key.
    return " ".join(re.sub(r'://[^"]*', "://...", message).split())
