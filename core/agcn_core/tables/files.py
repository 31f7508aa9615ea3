"""The files that a `file` setting names, and what their paths say: format, compression and partition."""

import glob
import itertools
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from agcn_core.errors import AgcnError

_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_FORMATS = {".parquet": "parquet", ".pq": "parquet", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
_FORMATS |= dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "xlsx")
_UNSUPPORTED_SUFFIXES = (".zip", ".xz", ".tar", ".feather", ".arrow", ".pkl", ".avro", ".orc", ".snappy")


class EmptyFileError(AgcnError):
    """A file has no content. Among other files, it is skipped."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is empty.")


def find_matching_files(pattern: str | Path, base_directory: Path = Path()) -> list[Path]:
    """Return the file at a path, the files under a directory or, if neither exists, those that a glob matches.

    Args:
        pattern: A path or a glob.
        base_directory: The directory that `pattern` is relative to.

    Raises:
        AgcnError: If `pattern` matches no file, or is a Delta table.
    """
    pattern = Path(pattern).expanduser()
    path = base_directory / pattern
    if path.is_dir():
        if (path / "_delta_log").exists():
            raise AgcnError(f"{path} is a Delta table, whose files include deleted rows; export it as Parquet.")
        pattern = Path(glob.escape(str(pattern)), "**", "*")
    elif path.exists():
        return [path]
    matches = sorted(glob.glob(str(pattern), root_dir=base_directory, recursive=True))  # noqa: PTH207
    files = [file for match in matches if (file := base_directory / match).is_file() and not _is_job_file(file)]
    if not files:
        raise AgcnError(f"There is no file {'in ' * path.is_dir()}{path}.")
    return files


def matches_pattern(file: Path, pattern: str, base_directory: Path) -> bool:
    """Return whether `find_matching_files` returns `file` for `pattern`, or would once `file` is written."""
    target = file.resolve()
    with suppress(AgcnError):  # An existing match may be a link to `file`.
        if any(match.resolve() == target for match in find_matching_files(pattern, base_directory)):
            return True
    path = Path(pattern).expanduser()
    is_literal = (base_directory / path).exists()
    root_parts = [*itertools.takewhile(lambda part: is_literal or glob.escape(part) == part, path.parts)]
    root = base_directory.joinpath(*root_parts).resolve()
    glob_parts = path.parts[len(root_parts) :] or ("**",)
    return target.is_relative_to(root) and _matches_parts(glob_parts, target.relative_to(root).parts)


def _matches_parts(pattern: tuple[str, ...], path: tuple[str, ...]) -> bool:
    if not pattern or not path:
        return not path and set(pattern) <= {"**"}
    if pattern[0] == "**":
        return _matches_parts(pattern[1:], path) or _matches_parts(pattern, path[1:])
    return fnmatch(path[0], pattern[0]) and _matches_parts(pattern[1:], path[1:])


def _is_job_file(file: Path) -> bool:
    """Return whether Spark or Hadoop wrote `file` beside its output, such as `_SUCCESS` or an unfinished part."""
    return (file.name.startswith("_") and not file.suffix) or "_temporary" in file.parts


def get_file_format(file: Path, configured_format: str | None = None) -> str:
    """Return the format that the suffix names, else `configured_format`, else "csv". Raises AgcnError."""
    name = file.stem if file.suffix.lower() in _COMPRESSIONS else file.name
    suffix = Path(name).suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES and not configured_format:
        raise AgcnError(f"{file.name}: {suffix} files are not supported; use CSV, TSV, Parquet, JSON Lines or xlsx.")
    return _FORMATS.get(suffix) or configured_format or "csv"


def open_bytes(file: Path) -> pa.NativeFile:
    """Open `file` for reading, decompressed. Reading to the end verifies its checksum."""
    return pa.input_stream(file, _COMPRESSIONS.get(file.suffix.lower()))


def read_partition_values(file: Path) -> dict[str, str | None]:
    """Return the values of the directories around `file` that are named `key=value`, as Hive and Spark write them."""
    pairs = (map(unquote, part.split("=", 1)) for part in file.parent.parts if "=" in part[1:])
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}
