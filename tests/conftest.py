import gc
import os
from importlib.util import find_spec
from pathlib import Path

import jax
import pytest

# Each process would otherwise claim three quarters of a GPU's memory, and tests run several.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Any device but the first CPU gets the code of a GPU, so a second one can stand in for a card.
jax.config.update("jax_num_cpu_devices", 2)
gc.set_threshold(100_000)  # tracing makes objects by the million
OPTIONAL = [
    "cloudpickle",
    "equinox",
    "formulaic",
    "joblib",
    "matplotlib",
    "mpmath",
    "numpyro",
    "polars",
    "pyarrow",
]


def pytest_addoption(parser):
    text = "run every fit, however small, on the GPU or on the CPU device that stands in for one"
    parser.addoption("--on-card", action="store_true", help=text)


def the_card():
    return jax.devices()[0 if jax.default_backend() != "cpu" else 1]


def pytest_configure(config):
    if config.getoption("--on-card"):
        jax.config.update("jax_default_device", the_card())


def missing_package(report, error):
    """Turn the failure in `report` into a skip, if it is for want of an optional package."""
    while error is not None and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    if error is not None and error.name in OPTIONAL and not find_spec(error.name):
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"needs {error.name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return missing_package(report, getattr(report.call.excinfo, "value", None))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    return missing_package((yield), getattr(call.excinfo, "value", None))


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
