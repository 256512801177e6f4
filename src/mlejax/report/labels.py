"""Finding the natural values that a user names."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mlejax.errors import InputError, suggestion
from mlejax.parameters.layout import Layout

Names = str | Sequence[str] | None


def listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def positions(layout: Layout, names: Names) -> dict[str, Any]:
    """For each parameter or label, its positions in the flat vector, shaped as it is declared."""
    by_name = layout.nested(np.arange(len(layout.names)))
    if names is None:
        return by_name
    known: dict[str, Any] = {}
    for label, leaf in layout.leaves.items():
        known[label] = own = np.arange(leaf.elements.start, leaf.elements.stop).reshape(
            leaf.start.shape
        )
        known |= {
            f"{label}[{','.join(map(str, at))}]": own[at] for at in np.ndindex(own.shape) if at
        }
    known |= {name: np.int64(i) for i, name in enumerate(layout.names)} | by_name
    for name in listed(names):
        if name not in known:
            raise InputError(f"{name!r} is not a parameter.{suggestion(str(name), known)}")
    return {name: known[name] for name in listed(names)}


def elements(layout: Layout, names: Names) -> np.ndarray:
    """The flat positions of everything that `names` covers, in their order."""
    if names is None:
        return np.arange(len(layout.names))
    found = [np.zeros(0, int)]
    for name in listed(names):
        if name in layout.declared:  # a module may have static leaves, which are no positions
            leaves = (leaf for label, leaf in layout.leaves.items() if _is_part(label, name))
            found += [np.arange(leaf.elements.start, leaf.elements.stop) for leaf in leaves]
        else:
            found += map(np.ravel, jax.tree.leaves(positions(layout, name)))
    return np.concatenate(found)


def _is_part(label: str, name: str) -> bool:
    return label == name or label.startswith((name + ".", name + "["))


def picked(layout: Layout, limits: np.ndarray, names: Names) -> dict[str, Any]:
    """`limits`, which has the natural values on its last axis but one, by parameter or label."""
    by_name = layout.nested(limits, axis=-2)
    if names is None:
        return by_name
    places = positions(layout, names)
    return {n: by_name[n] if n in by_name else limits[..., at, :] for n, at in places.items()}
