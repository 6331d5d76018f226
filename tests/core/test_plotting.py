import sys

import numpy as np
import pytest

from logdens.core.errors import DataError
from logdens.core.plotting import MAX_PANELS, create_panels, get_plot_range, select_scalars

NAMES = [*(f"z[{i}]" for i in range(500)), "mu", "tau"]


def test_default_selection_includes_every_array():
    assert select_scalars(NAMES, None) == [*range(MAX_PANELS - 2), 500, 501]


def test_names_select_arrays_or_elements():
    assert select_scalars(NAMES[495:], ["tau", "z"]) == [6, 0, 1, 2, 3, 4]
    assert select_scalars(NAMES, "z[7]") == [7]
    with pytest.raises(DataError, match="Did you mean 'tau'"):
        select_scalars(NAMES, "taus")
    with pytest.raises(DataError, match="got 500"):
        select_scalars(NAMES, "z")


def test_histogram_range_excludes_outliers():
    low, high = get_plot_range(np.random.default_rng(0).standard_cauchy(10_000))
    assert -12 < low < -10 and 10 < high < 12


def test_missing_matplotlib_error_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        create_panels(1)
