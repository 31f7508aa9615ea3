"""The numbered, immutable versions in a model directory, and the switch between them.

`versions/N` holds a whole model. The live version is the one whose manifest equals the directory's own, so a switch is
one atomic rename. The directory's other files are copies of the live version's, for programs that read them.
"""

import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import orjson

from agcn_core.errors import AgcnError
from agcn_core.model import directory
from agcn_core.model.directory import MANIFEST_FILE, Manifest, read_manifest, read_verified_file

VERSIONS_DIRECTORY = "versions"
_COPIED_FILES = (
    directory.NETWORK_FILE,
    directory.VOCABULARY_FILE,
    directory.TRAINED_PAIRS_FILE,
    directory.CHECKPOINT_FILE,
    MANIFEST_FILE,  # Last, since it makes the switch.
)


def is_version_directory(path: Path) -> bool:
    """Return whether `path` names one version inside a model directory."""
    return path.parent.name == VERSIONS_DIRECTORY and path.name.isdecimal()


def get_model_directory(path: Path) -> Path:
    """Return `path`, or the model directory around it if it is one version."""
    return path.parent.parent if is_version_directory(path) else path


def format_model_name(path: Path, manifest: Manifest) -> str:
    """Return the name that responses and metrics give the model in `path`, such as `feed@3fa2c1`."""
    return f"{get_model_directory(path).name}@{manifest.version}"


class ModelVersions:
    """The versions in the model directory `path`, which need not exist. Hold `lock` for any change."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._versions_path = path / VERSIONS_DIRECTORY
        self._history_file = self._versions_path / "history.json"
        self._staging_path = self._versions_path / ".staging"

    def get_version_path(self, number: int) -> Path:
        return self._versions_path / str(number)

    def list_numbers(self) -> list[int]:
        """Return the numbers of the versions, the oldest first."""
        return sorted(int(path.name) for path in self._versions_path.glob("*") if path.name.isdecimal())

    def find_live_number(self) -> int | None:
        """Return None if no model is live, or the live one is not a version yet."""
        return self._find_number(self.path)

    def _find_number(self, model_path: Path) -> int | None:
        manifest = _read_if_present(model_path / MANIFEST_FILE)
        numbers = reversed(self.list_numbers()) if manifest else ()
        return next(
            (n for n in numbers if _read_if_present(self.get_version_path(n) / MANIFEST_FILE) == manifest), None
        )

    def resolve_live_path(self) -> Path:
        """Return the directory that has the live model's files. No switch changes those."""
        number = self.find_live_number()
        return self.path if number is None else self.get_version_path(number)

    @property
    def awaits_first_model(self) -> bool:
        """Whether no model has been live here yet."""
        return not self.path.exists() or (self._versions_path.is_dir() and not (self.path / MANIFEST_FILE).exists())

    def list_history(self) -> list[int]:
        """Return the versions that were live and were not rolled back, up to the live one."""
        live = self.find_live_number()
        history: list[int] = orjson.loads(_read_if_present(self._history_file) or b"[]")
        if live in history:  # Later entries are from a rollback, or from a switch that was interrupted.
            history = history[: len(history) - history[::-1].index(live)]
        elif live is not None:
            history.append(live)
        numbers = self.list_numbers()
        return [number for number in history if number in numbers]

    def validate_writable(self) -> None:
        """Raise AgcnError if adding a version would change an immutable one, or mix with unrelated files."""
        path = self.path
        if is_version_directory(path):
            raise AgcnError(f"{path} is one immutable version; use {get_model_directory(path)}, which has them all.")
        is_model = (path / MANIFEST_FILE).is_file() or (self._versions_path / ".lock").exists()
        other_files = (child for child in path.glob("*") if child != self._versions_path or any(child.iterdir()))
        if not is_model and (path.is_file() or any(other_files)):
            raise AgcnError(f"{path} exists and is not a model directory, so it is not replaced; use another path.")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Wait for other writers. A live model that is not a version yet, such as a released one, becomes one."""
        self.validate_writable()
        self._versions_path.mkdir(parents=True, exist_ok=True)
        with (self._versions_path / ".lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            shutil.rmtree(self._staging_path, ignore_errors=True)
            if (self.path / MANIFEST_FILE).is_file():
                self._add_files(self.path, _COPIED_FILES)
            yield

    def add_version(self, model_path: Path) -> int:
        """Copy the model in `model_path` to a new version, unless one equals it, and return that version's number."""
        return self._add_files(model_path, (*_COPIED_FILES, directory.REPORT_FILE))

    def _add_files(self, model_path: Path, names: Collection[str]) -> int:
        if (number := self._find_number(model_path)) is not None:
            return number
        number = max(self.list_numbers(), default=0) + 1
        self._staging_path.mkdir()
        for name in names:
            if (model_path / name).is_file():
                _copy_atomically(model_path / name, self._staging_path / name)
        _rename_durably(self._staging_path, self.get_version_path(number))
        return number

    def promote(self, number: int) -> None:
        """Make a version live. Raises AgcnError if it is damaged."""
        history = self.list_history()
        self._switch(number, history if history[-1:] == [number] else [*history, number])

    def find_previous_number(self) -> int | None:
        """Return the version that a rollback makes live, or None if there is none."""
        history = self.list_history()
        return next((number for number in reversed(history) if number != history[-1]), None)

    def roll_back(self, number: int) -> None:
        """Make the result of `find_previous_number` live. Raises AgcnError if it is damaged."""
        self._switch(number, self.list_history())

    def _switch(self, number: int, history: list[int]) -> None:
        version_path = self.get_version_path(number)
        manifest = read_manifest(version_path)
        for name in (directory.NETWORK_FILE, directory.VOCABULARY_FILE):
            read_verified_file(version_path, manifest, name)
        _write_atomically(self._history_file, orjson.dumps(history))
        for name in _COPIED_FILES:
            if (version_path / name).is_file():
                _copy_atomically(version_path / name, self.path / name)
            else:
                (self.path / name).unlink(missing_ok=True)

    def prune(self, keep_count: int, used_paths: Collection[Path]) -> None:
        """Delete all but the newest `keep_count` versions, the live one, the one before it, and `used_paths`."""
        protected = self.find_live_number(), self.find_previous_number()
        for number in self.list_numbers()[:-keep_count]:
            if number not in protected and self.get_version_path(number).resolve() not in used_paths:
                shutil.rmtree(self.get_version_path(number).rename(self._staging_path))


def _read_if_present(file: Path) -> bytes | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return file.read_bytes()
    return None


def _copy_atomically(source: Path, target: Path) -> None:
    """Keep the modification time, which is the only date of a model of format 1."""
    _write_atomically(target, source.read_bytes())
    os.utime(target, ns=(source.stat().st_atime_ns, source.stat().st_mtime_ns))


def _write_atomically(file: Path, content: bytes) -> None:
    staging_path = file.with_name(f".{file.name}.tmp")
    with staging_path.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    _rename_durably(staging_path, file)


def _rename_durably(source: Path, target: Path) -> None:
    source.replace(target)
    descriptor = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
