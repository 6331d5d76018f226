"""Small programs that combine labels, tables and distributions as users do, each against an independent value."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import polars as pl
import pytest
from scipy import stats

import logdens as ld

EFFECTS = np.array([0.5, -1, 2])
Y = np.array([0.3, -0.8, 1.4, 0.1])


def test_three_nested_tables_are_aligned_by_key():
    model = ld.prior(
        district_effect=lambda income: ld.Normal(income, 1),
        school_effect=lambda district_effect, district: ld.Normal(district_effect[district], 1),
    )
    model += ld.likelihood(y=lambda school_effect, school: ld.Normal(school_effect[school], 1))
    kernel = model.given(pl.DataFrame({"school": list("cabc"), "y": Y}))
    kernel = kernel.given(pl.DataFrame({"district": ["south", "north"], "income": [5.0, 7]}))
    kernel = kernel.given(pl.DataFrame({"school": list("cab"), "district": ["north", "south", "north"]}))
    residuals = np.r_[EFFECTS[:2] - [7, 5], EFFECTS - EFFECTS[[1, 0, 0]], Y - EFFECTS[[2, 0, 1, 2]]]
    actual = kernel(district_effect=EFFECTS[:2], school_effect=EFFECTS)
    assert actual == pytest.approx(stats.norm.logpdf(residuals).sum())


def test_ratings_updated_in_a_scan_share_levels():
    def score_games(rate, home, away, y):
        def update_ratings(ratings, game):
            first, second, margin = game
            error = margin - ratings[first] + ratings[second]
            return ratings.at[first].add(rate * error).at[second].add(-rate * error), -(error**2)

        return jax.lax.scan(update_ratings, jnp.zeros(3), (home, away, y))[1]

    ratings, expected = dict.fromkeys("abc", 0.0), 0.0
    for first, second, margin in zip("aabb", "bccc", Y, strict=True):
        error = margin - ratings[first] + ratings[second]
        ratings[first] += 0.3 * error
        ratings[second] -= 0.3 * error
        expected -= error**2
    kernel = (ld.prior(rate=ld.Flat()) + ld.log_likelihood(score_games)).given(
        home=list("aabb"), away=list("bccc"), y=Y
    )
    assert kernel(rate=0.3) == pytest.approx(expected)


def test_numpyro_negative_binomial_with_zero_exposure_has_exact_gradient():
    model = ld.prior(rate=ld.Flat(ld.positive()))
    model += ld.likelihood(y=lambda rate, exposure: dist.NegativeBinomial2(rate * exposure, 4.0))
    _, gradient = model.given(y=[0, 3], exposure=[0.0, 2.0]).value_and_grad(rate=1.0)
    assert gradient["rate"] == pytest.approx(3 - (3 + 4) * 2 / (2 + 4))
