import pytest

import logdens as ld
from benchmarks import score, suite

NAMES = ["eight_schools", "diamonds"]
NAMES += [pytest.param(name, marks=pytest.mark.slow) for name in ("kidiq", "arK", "garch", "gauss_mix")]


# Eight schools has occasional divergences under any NUTS.
@pytest.mark.filterwarnings("ignore::logdens.LogdensWarning")
@pytest.mark.parametrize("name", NAMES)
def test_default_fit_matches_reference_draws(name, reference_data):
    result = score.score_fit(ld.sample(suite.build_kernel(name), seed=0), score.load_reference(name))
    assert result["failure"] is None
    # A poorly mixed fit would agree with anything, within its wide errors.
    assert result["ess"] > 1000
