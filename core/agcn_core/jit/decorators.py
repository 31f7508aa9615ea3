"""The decorators that compile kernels, and the key of their on-disk cache."""

import ast
import sys
from collections.abc import Callable
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numba.misc.appdirs
import xxhash

F = TypeVar("F", bound=Callable[..., Any])

_PACKAGE_PREFIX = "agcn"


@cache
def _read_source(module_name: str) -> bytes:
    return Path(str(sys.modules[module_name].__file__)).read_bytes()


@cache
def _list_imports(module_name: str) -> list[str]:
    """Return the project's modules that a loaded module imports at its top level, which is all that a kernel sees."""
    names = set[str]()
    for statement in ast.parse(_read_source(module_name)).body:
        if isinstance(statement, ast.Import):
            names.update(alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            relative_name = "." * statement.level + (statement.module or "")
            parent = resolve_name(relative_name, sys.modules[module_name].__package__)
            names.update([parent, *(f"{parent}.{alias.name}" for alias in statement.names)])
    return sorted(name for name in names if name.startswith(_PACKAGE_PREFIX) and name in sys.modules)


@cache
def _get_cache_directory(module_name: str) -> str:
    """numba checks only a kernel's own file for changes, so the directory is named after all that the file imports."""
    module_names = [module_name]
    for name in module_names:
        module_names += [imported for imported in _list_imports(name) if imported not in module_names]
    digest = xxhash.xxh64_hexdigest(b"".join(map(_read_source, module_names)))
    return str(Path(numba.config.CACHE_DIR or numba.misc.appdirs.user_cache_dir("agcn"), digest))


def _compile_function(function: F, use_cache: bool, **options: bool) -> F:
    compiled = numba.njit(function, nogil=True, _nrt=False, error_model="numpy", **options)
    if use_cache:
        configured_directory = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = _get_cache_directory(function.__module__)
        try:
            compiled.enable_caching()
        except RuntimeError:
            pass  # No directory is writable, as on a read-only file system: compile at each start.
        finally:
            numba.config.CACHE_DIR = configured_directory
    return cast(F, compiled)


def kernel(function: F) -> F:
    """Compile a function that Python calls.

    It cannot allocate: without reference counting, passing tuples of arrays costs nothing.
    """
    return _compile_function(function, use_cache=True)


def inline(function: F) -> F:
    """Compile a function that kernels call. It cannot allocate, and is inlined, as passing tuples of arrays is slow."""
    without_wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return _compile_function(function, use_cache=False, forceinline=True, **without_wrappers)
