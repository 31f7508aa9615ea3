"""Whether the tests that are marked `gpu` can run."""

from pathlib import Path

import pytest

HAS_GPU = Path("/dev/nvidiactl").exists()  # With a GPU, a missing library is a failure and no reason to skip.
BACKEND_NAMES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
