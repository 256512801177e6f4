"""What REML adds to a fit: the coefficients, their errors, and which fits can be compared."""

import json
import zlib

import numpy as np

from mlejax.data.checksums import checksum
from mlejax.data.records import Dataset
from mlejax.errors import InputError
from mlejax.parameters.layout import Labels, Layout
from mlejax.parameters.transforms import Interval
from mlejax.trace.likelihood import Likelihood

_PRODUCTS = ("mul", "dot_general", "gather")


def integrated_positions(reml: Labels | bool, layout: Layout, fixed: np.ndarray) -> np.ndarray:
    """Where the values that `reml` names are in the natural vector, less any that are fixed."""
    if reml is None or reml is False:
        return np.zeros(0, int)
    names = [reml] if isinstance(reml, str) else reml
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InputError(
            f'`reml` takes the names of the parameters to integrate out, such as reml="beta", '
            f"not {reml!r}."
        )
    owners = [leaf for leaf in layout.leaves.values() for _ in range(leaf.start.size)]
    chosen = np.isin(np.arange(len(fixed)), layout.elements(names, "reml"))
    for i in np.flatnonzero(chosen):
        if not isinstance(owners[i].transform, Interval) or np.isfinite(layout.limits[:, i]).any():
            raise InputError(
                f"REML integrates over the whole real line, but {layout.names[i]!r} is "
                "constrained. Name only the coefficients of the mean in `reml`."
            )
    return np.flatnonzero(chosen & ~fixed)


def design_of(
    likelihood: Likelihood, dataset: Dataset, layout: Layout, positions: np.ndarray
) -> int:
    """Equal for two fits if the same data multiplies equally many integrated coefficients."""
    program = likelihood.terms.program
    theta, *arrays = program.inputs
    slices = (op for op in program.ops if op.name == "slice" and op.inputs[0] == theta)
    spans = {o.outputs[0]: (*o.params["start_indices"], *o.params["limit_indices"]) for o in slices}
    own = [slot for slot, span in spans.items() if np.isin(np.arange(*span), positions).any()]
    coefficients = program.downstream(own or [theta]) - program.downstream(arrays)
    products = (op for op in program.ops if op.name in _PRODUCTS and coefficients & {*op.inputs})
    read = program.upstream(slot for op in products for slot in op.inputs)
    # A trace of one group holds only that group's rows, so named data comes from the dataset.
    given = zip(arrays, [*likelihood.labels, *[""] * len(arrays)], likelihood.arrays, strict=False)
    found = [np.atleast_1d(dataset.arguments.get(k, a)) for slot, k, a in given if slot in read]
    columns = (column for array in found for column in array.reshape(len(array), -1).T)
    leaves = [leaf.elements for leaf in layout.leaves.values()]
    left_out = [
        tuple((np.setdiff1d(np.arange(at.start, at.stop), positions) - at.start).tolist())
        for at in leaves
        if ((at.start <= positions) & (positions < at.stop)).any()
    ]
    design = len(positions), sorted({*map(checksum, columns)}), sorted({*filter(None, left_out)})
    return zlib.crc32(json.dumps(design).encode())  # saved fits hold this number
