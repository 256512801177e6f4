import os
from pathlib import Path

import jax
import pytest

# Each process would otherwise claim three quarters of a GPU's memory, and tests run several.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Any device but the first CPU gets the code of a GPU, so a second one can stand in for a card.
jax.config.update("jax_num_cpu_devices", 2)


def pytest_addoption(parser):
    text = "run every fit, however small, on the GPU or on the CPU device that stands in for one"
    parser.addoption("--on-card", action="store_true", help=text)


def the_card():
    return jax.devices()[0 if jax.default_backend() != "cpu" else 1]


def pytest_configure(config):
    if config.getoption("--on-card"):
        jax.config.update("jax_default_device", the_card())


@pytest.fixture
def card():
    return the_card()


@pytest.fixture(scope="session")
def shared() -> Path:
    """The folder of reference data beside the checkout, which its licence keeps out of it."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return folder
