"""Tables of results as data frames."""

from collections.abc import Mapping
from typing import Any

import narwhals as nw

Frame = Any  # a table of whichever library the user asks for


def frame(columns: Mapping[str, object], backend: str, index: str | None = None) -> Frame:
    """A "pandas", "polars" or "pyarrow" table. Only pandas has an `index`."""
    table = nw.from_dict(dict(columns), backend=backend)  # type: ignore[arg-type]
    return (nw.maybe_set_index(table, index) if index else table).to_native()
