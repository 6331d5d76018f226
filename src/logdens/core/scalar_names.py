"""Grouping and selecting the names of scalar elements, such as `"mu"` and `"beta[0]"`."""

from collections.abc import Sequence


def group_by_array(scalars: Sequence[str]) -> dict[str, list[int]]:
    """The indices in `scalars` of each array's elements."""
    arrays: dict[str, list[int]] = {}
    for index, label in enumerate(scalars):
        arrays.setdefault(label.partition("[")[0], []).append(index)
    return arrays


def select_round_robin(scalars: Sequence[str], count: int) -> list[int]:
    """The indices of up to `count` of `scalars`, selected round-robin from the arrays so that each is represented."""
    ranked = sorted(pair for indices in group_by_array(scalars).values() for pair in enumerate(indices[:count]))
    return sorted(index for _, index in ranked[:count])
