import os
from pathlib import Path

import pytest

# Each process would otherwise claim three quarters of a GPU's memory, and tests run several.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(scope="session")
def shared() -> Path:
    """The folder of reference data beside the checkout, which its licence keeps out of it."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return folder
