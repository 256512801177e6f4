"""What a column of labels becomes, given what the function does with it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from mlejax.arrays import PyTree
from mlejax.data.column import Column, Content, Levels, are_numbers, in_order, merged_levels
from mlejax.data.labels import (
    are_integers,
    find_twins,
    refuse_gaps_among_numbers,
    refuse_misread,
    refuse_quantities,
    two_spellings,
)
from mlejax.data.records import Dataset, Ragged, labelled
from mlejax.errors import InputError

# By the label of a leaf: its new levels, or None if it is to hold the labels, which are numbers.
Codings = Mapping[str, Levels | None]


class Usage(NamedTuple):
    """What the function does with one leaf of the data."""

    is_computed_with: bool = False
    is_compared: bool = False  # with a number
    partners: frozenset[str] = frozenset()  # leaves that index the same array, or are compared
    # Leaves that index another axis of the same square array, and the length of its side.
    neighbours: frozenset[tuple[str, int]] = frozenset()
    length: int = 0  # of the shortest axis that it indexes

    @property
    def is_number(self) -> bool:
        return self.is_computed_with or self.is_compared


def codings_for(dataset: Dataset, usages: Mapping[str, Usage]) -> Codings:
    """The changes that `usages` call for. Labels that would pass for numbers are refused."""
    are_numeric = {k for k in usages if are_numbers(dataset.levels[k])}
    numbers = {k for k in are_numeric if usages[k].is_number}
    numbers |= {k for k in are_numeric if usages[k].partners & numbers}
    found: dict[str, Levels | None] = dict.fromkeys(numbers)
    for label in sorted(usages.keys() - numbers):
        column, usage = _column(dataset, label), usages[label]
        refuse = refuse_misread if usage.is_compared else refuse_gaps_among_numbers
        refuse = refuse_quantities if usage.is_computed_with else refuse
        refuse(column, lambda row: int(dataset.locate(np.array(row))))
        found[label] = _common_levels(dataset, sorted(_sharing(label, dataset, usages) - numbers))
        _refuse_ambiguous_index(column.name, found[label] or (), usage.length)
    return {label: own for label, own in found.items() if own != dataset.levels[label]}


def _refuse_ambiguous_index(name: str, levels: Levels, length: int) -> None:
    """An array that is too long for the codes, but holds the labels, may be meant for either."""
    is_position = are_numbers(levels) and set(levels) < set(range(length))
    if is_position and levels != tuple(range(len(levels))):
        raise InputError(
            f"The {len(levels)} categories of {name} index an array of {length} entries, so it is "
            "unclear whether their numbers or their codes are meant. Convert the column to "
            "integers, or give the array one entry for each category."
        )


def _column(dataset: Dataset, label: str) -> Column:
    codes, (name, kind) = np.asarray(labelled(dataset.arguments)[label]), dataset.contents[label]
    gaps = codes != codes
    return Column(name, np.where(gaps, 0, codes).astype(int), gaps, dataset.levels[label], kind)


def _sharing(label: str, dataset: Dataset, usages: Mapping[str, Usage]) -> set[str]:
    """The leaves in which one label must have one code."""
    found, pending = {label}, [label]
    while pending:
        own = set(dataset.levels[current := pending.pop()])
        others = set(usages[current].partners)
        for other, side in usages[current].neighbours:  # as in a matrix of transitions
            theirs = set(dataset.levels[other])
            if own & theirs and len(own | theirs) <= side:
                others.add(other)
        pending += others - found
        found |= others
    return found


def _common_levels(dataset: Dataset, labels: list[str]) -> Levels:
    name = " and ".join(dataset.contents[label][0] for label in labels)
    everything = dict.fromkeys(level for label in labels for level in dataset.levels[label])
    if len(labels) > 1 and (twins := find_twins(list(everything))):
        raise InputError(two_spellings(name, *map(ascii, twins)))
    kinds = {label: dataset.contents[label][1] for label in labels}
    listed = [k for k in labels if kinds[k] in (Content.CATEGORICAL, Content.ORDERED)]
    if not listed and are_integers(list(everything)):
        return tuple(sorted(everything, key=lambda text: int(str(text))))
    kind = Content.ORDERED if Content.ORDERED in kinds.values() else Content.CATEGORICAL
    first = merged_levels([dataset.levels[label] for label in listed], kind, name)
    return (*first, *in_order(everything.keys() - set(first), name))


def recoded(dataset: Dataset, codings: Codings) -> Dataset:
    levels = {k: own for k, own in {**dataset.levels, **codings}.items() if own is not None}
    arguments = recoded_leaves(dataset.arguments, dataset, codings)
    return replace(dataset, arguments=arguments, levels=levels)


def recoded_leaves(
    arguments: dict[str, PyTree], dataset: Dataset, codings: Codings
) -> dict[str, PyTree]:
    """`arguments`, which hold the codes of `dataset`."""

    def leaf(label: str, codes: PyTree) -> PyTree:
        if label not in codings:
            return codes
        if isinstance(codes, Ragged):
            return replace(codes, values=leaf(label, codes.values))
        old, new = dataset.levels[label], codings[label]
        place = {level: code for code, level in enumerate(new or ())}
        table = np.array(old if new is None else [place[level] for level in old])
        if (gaps := codes != codes).any():
            return np.where(gaps, np.nan, table[np.where(gaps, 0, codes).astype(int)])
        return table[np.asarray(codes, int)]

    found = [leaf(label, codes) for label, codes in labelled(arguments).items()]
    trees = jax.tree.unflatten(jax.tree.structure(list(arguments.values())), found)
    return dict(zip(arguments, trees, strict=True))
