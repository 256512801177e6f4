import json
import sys
from functools import cache
from pathlib import Path

import pandas as pd
import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "acceptance"))  # for its models


@pytest.fixture(scope="session")
def case(shared):
    """A reference case's table and expected figures."""

    @cache
    def read(name):
        folder = shared / "reference" / name
        expected = json.loads((folder / "case.json").read_text())["expected"]
        return pd.read_csv(folder / "data.csv"), expected

    return read


@pytest.fixture(scope="session")
def fitted(case):
    """A reference case's fit and expected figures."""
    from reference_cases import CASES

    @cache
    def fit(name):
        (table, expected), (model, keywords) = case(name), CASES[name]
        return model.fit(table, **keywords), expected

    return fit
