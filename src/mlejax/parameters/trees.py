"""Walking nested parameters in the order in which they were written."""

from collections.abc import Callable, Mapping
from numbers import Number

import jax
import numpy as np

from mlejax.arrays import PyTree
from mlejax.parameters.declarations import Coefficients, Declaration

_DECLARED = (Declaration, Coefficients)


def map_parameters(
    replace: Callable[[str, PyTree], PyTree], tree: PyTree, path: str = ""
) -> PyTree:
    """`tree` with each parameter replaced by ``replace(label, parameter)``.

    A list of numbers is one parameter. In a module (any pytree other than a dict, list
    or tuple) only floats and declarations are parameters; the other leaves are kept.
    """
    if isinstance(tree, Mapping):
        return {
            key: map_parameters(replace, value, f"{path}.{key}" if path else key)
            for key, value in tree.items()
        }
    if isinstance(tree, tuple) and hasattr(tree, "_asdict"):
        return type(tree)(**map_parameters(replace, tree._asdict(), path))
    if _holds_only_numbers(tree):
        return replace(path, tree)
    if isinstance(tree, list | tuple):
        return type(tree)(map_parameters(replace, v, f"{path}[{i}]") for i, v in enumerate(tree))
    if jax.tree_util.all_leaves([tree]):
        return replace(path, tree)

    def in_module(keys: jax.tree_util.KeyPath, leaf: PyTree) -> PyTree:
        dtype = getattr(leaf, "dtype", type(leaf))
        is_parameter = isinstance(leaf, _DECLARED) or jax.dtypes.issubdtype(dtype, np.floating)
        return replace(path + jax.tree_util.keystr(keys), leaf) if is_parameter else leaf

    return jax.tree_util.tree_map_with_path(in_module, tree)


def by_label(tree: PyTree) -> dict[str, PyTree]:
    """The parameters of `tree` by their labels, such as ``"params.mu"``."""
    found: dict[str, PyTree] = {}
    map_parameters(found.setdefault, tree)
    return found


def _holds_only_numbers(tree: PyTree) -> bool:
    if isinstance(tree, list | tuple):
        return bool(tree) and all(_holds_only_numbers(item) for item in tree)
    return isinstance(tree, Number)


def is_part(label: str, whole: str) -> bool:
    """Whether `label` is `whole`, or names something inside it."""
    return label == whole or label.startswith((whole + ".", whole + "["))
