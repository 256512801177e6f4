"""Reading the user's data, once, as whichever kind of `Data` it is."""

from collections import deque
from typing import Literal

import numpy as np

from mlejax.arrays import PyTree
from mlejax.data.batch import ManyDatasets
from mlejax.data.datasets import why_bad
from mlejax.data.interface import Data, OneDataset
from mlejax.data.many import bind_many
from mlejax.data.reader import Reader
from mlejax.data.records import Request
from mlejax.data.single import bind
from mlejax.data.sources import Stream
from mlejax.data.streamed import StreamedData, bind_stream
from mlejax.data.table import snapshot
from mlejax.data.traced import bind_traced
from mlejax.errors import InputError

Method = Literal["fit", "fit_many", "estimate"]


def read(data: PyTree, request: Request, method: Method, by: PyTree = None) -> Data:
    if method == "fit_many":
        return _many(Reader(data, stacked=by is None), request, snapshot(by))
    if method == "estimate":
        return bind_traced(data, request)
    return bind_stream(data, request) if isinstance(data, Stream) else _one(Reader(data), request)


def read_again(data: Data, request: Request) -> Data:
    """Other columns or formulas for the rows of `data`. Rows that it dropped stay dropped."""
    request = request.on_rows_of(data.request)
    if isinstance(data, StreamedData):
        deque(data.chunks(), 0)  # a whole pass refuses a source that has changed
        return bind_stream(data.passes.stream, request)
    if isinstance(data, ManyDatasets):
        return _many(data.reader, request, data.by)
    if type(data) is not OneDataset:
        raise InputError(
            "One fit of a batch keeps its data. To change that, refit the batch, or call `fit`."
        )
    return _one(data.reader, request)


def _one(reader: Reader, request: Request) -> OneDataset:
    return OneDataset(reader, request, bind(reader, request))


def _many(reader: Reader, request: Request, by: PyTree) -> ManyDatasets:
    datasets = bind_many(reader, by, request)
    if datasets.bad.all():
        raise InputError(
            f"No dataset can be fitted. The first, {datasets.keys[0]}: {why_bad(datasets, 0)}"
        )
    lengths = datasets.lengths[0] if datasets.lengths else 0
    example = datasets.one(int(np.argmax(np.where(datasets.bad, -1, lengths))))
    return ManyDatasets(reader, request, example, datasets, by)
