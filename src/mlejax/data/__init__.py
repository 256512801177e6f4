"""From what users have (arrays, tables, formulas, streams) to the arrays a function needs."""

from mlejax.data.column import widened
from mlejax.data.finite import require_finite
from mlejax.data.records import Dataset, Request, Shared, shared
from mlejax.data.single import bind

__all__ = ["Dataset", "Request", "Shared", "bind", "require_finite", "shared", "widened"]
