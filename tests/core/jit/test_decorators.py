import os
import subprocess
import sys

import pytest

from agcn_core.jit.decorators import kernel

KERNEL_MODULE = """
from {decorator_module} import kernel
{import_statement}

@kernel
def get_value():
    return {expression}

print(get_value(), sum(get_value.stats.cache_hits.values()))
"""


@pytest.mark.parametrize(
    ("import_statement", "expression"),
    [
        ("from agcn_example.package import VALUE", "VALUE"),
        ("from agcn_example.package import constants", "constants.VALUE"),
        ("import agcn_example.package.constants as constants", "constants.VALUE"),
    ],
    ids=["re-export", "submodule", "import"],
)
def test_kernel_cache_is_invalidated_by_an_edited_dependency(tmp_path, import_statement, expression):
    package = tmp_path / "agcn_example/package"
    package.mkdir(parents=True)
    (package.parent / "__init__.py").touch()
    (package / "__init__.py").write_text("from .constants import VALUE\n" * (expression == "VALUE"))
    (package.parent / "kernels.py").write_text(
        KERNEL_MODULE.format(
            decorator_module=kernel.__module__, import_statement=import_statement, expression=expression
        )
    )

    def run_kernel(value):
        """Return the kernel's result and its number of cache hits."""
        (package / "constants.py").write_text(f"VALUE = {value}\n")
        command = [sys.executable, "-B", "-c", "import agcn_example.kernels"]
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    assert [run_kernel(value) for value in (1, 1, 2)] == [["1", "0"], ["1", "1"], ["2", "0"]]
