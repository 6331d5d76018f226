"""The levels of a labelled column: the label that each integer code stands for."""

import re
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np

from logdens.core.errors import DataError, format_names, suggest_name

_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# Matches "0.5%", "$1,000", "USD 5", "pH 7.4", "Jan 3" and "Q1 2020", but not identifiers such as "arm2" or "wave 1".
_QUANTITY = re.compile(rf"^[\W_]*\d|^[A-Z]{{3}} \d|[$€£¥]\s*\d|\d[.,:/]\d|\b\d{{4}}\b|^(?i:{_MONTHS})[a-z]*\W+\d")
_MAX_REPORTED_LABELS = 5


class Levels(tuple[Any, ...]):
    """Labels in the order of their codes.

    `is_declared` is false if the order is only the sorted one, so that further labels may be sorted into it.
    """

    is_declared: bool

    def __new__(cls, labels: Iterable[Hashable] = (), is_declared: bool = True) -> Self:
        levels = super().__new__(cls, labels)
        levels.is_declared = is_declared
        return levels

    def __reduce__(self) -> tuple[object, ...]:
        return Levels, (tuple(self), self.is_declared)

    @cached_property
    def codes(self) -> Mapping[Hashable, int]:
        """The code of each label."""
        return {label: code for code, label in enumerate(self)}

    @cached_property
    def is_text(self) -> bool:
        """Whether any label is a string."""
        return any(isinstance(label, str) for label in self)

    @cached_property
    def hides_numbers(self) -> bool:
        """Whether some label is, or spells, a number or date that differs from its code."""
        return any(
            (not isinstance(label, str) or _QUANTITY.search(label)) and _parse_float(label) != code
            for code, label in enumerate(self)
        )

    @cached_property
    def has_numeric_codes(self) -> bool:
        """Whether each label is, or spells, its own code."""
        return all(label in (code, str(code), str(float(code))) for code, label in enumerate(self))

    @property
    def allows_arithmetic(self) -> bool:
        """Whether codes may serve as numbers: as the labels' values, or as an indicator of the second of two levels."""
        return self.has_numeric_codes or (len(self) == 2 and not self.hides_numbers)

    def find_codes(self, labels: Iterable[Hashable]) -> np.ndarray:
        """The code of each of `labels`, with -1 for one that is not a level."""
        return np.array([self.codes.get(label, -1) for label in labels], np.int64)

    def suggest_label(self, label: Hashable) -> str:
        """The sentence that follows an error about the unknown `label`."""
        if self.is_text and (hint := suggest_name(str(label), map(str, self[:1000]))).startswith("Did you mean"):
            return hint
        return f"The levels are {format_labels(self)}."


def as_levels(labels: Iterable[Hashable]) -> Levels:
    """`labels` as levels. The order of a plain sequence counts as declared."""
    return labels if isinstance(labels, Levels) else Levels(labels)


def infer_levels(labels: Iterable[Any]) -> Levels:
    """The distinct `labels`, sorted. Raises `TypeError` if they have no common order."""
    return Levels(sorted(set(labels)), is_declared=False)


def merge_levels(levels_by_source: Mapping[str, Levels]) -> Levels:
    """The levels that several sources share: the declared ones if there are any, or else the sorted union.

    The keys describe the sources. Raises a `DataError` if a declared order omits a label or contradicts another.
    """
    first, *others = levels_by_source.values()
    if all(levels == first and levels.is_declared == first.is_declared for levels in others):
        return first
    sources = " and ".join(list(levels_by_source)[:_MAX_REPORTED_LABELS])
    declared = {source: levels for source, levels in levels_by_source.items() if levels.is_declared}
    if not declared:
        try:
            return infer_levels(label for levels in levels_by_source.values() for label in levels)
        except TypeError:
            raise DataError(
                f"{sources} must share their levels, but their labels have different types. Convert them to one type."
            ) from None
    reference = max(declared, key=lambda source: len(declared[source]))
    merged = declared[reference]
    for source, levels in levels_by_source.items():
        codes = merged.find_codes(levels)
        if np.any(codes < 0):
            problem = f"{source} has the label {levels[int(np.argmin(codes))]!r}, which {reference} lacks"
        elif levels.is_declared and np.any(np.diff(codes) < 0):
            problem = f"{source} declares the order {format_labels(levels)} and {reference} {format_labels(merged)}"
        else:
            continue
        raise DataError(f"{sources} must share their levels, but {problem}. Declare the same categories for each.")
    return merged


def format_labels(labels: tuple[Hashable, ...]) -> str:
    """The first few labels, for a message."""
    return format_names(labels[:_MAX_REPORTED_LABELS]) + (", ..." if len(labels) > _MAX_REPORTED_LABELS else "")


def _parse_float(label: Any) -> float | None:
    try:
        return float(label)
    except (TypeError, ValueError):
        return None
