"""From what users have (arrays, tables, formulas, streams) to the arrays a function needs."""

from mlejax.data.column import widened
from mlejax.data.datasets import Datasets, unusable, why_bad
from mlejax.data.finite import require_finite
from mlejax.data.many import bind_many
from mlejax.data.records import Dataset, Ragged, Request, Shared, shared
from mlejax.data.single import bind
from mlejax.data.sources import Stream, stream
from mlejax.data.streamed import StreamedData, bind_stream

__all__ = [
    "Dataset",
    "Datasets",
    "Ragged",
    "Request",
    "Shared",
    "Stream",
    "StreamedData",
    "bind",
    "bind_many",
    "bind_stream",
    "require_finite",
    "shared",
    "stream",
    "unusable",
    "why_bad",
    "widened",
]
