"""The benchmark's targets. Each names its data, and the model that `benchmarks.models` writes in every language."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks import data
from benchmarks.data import POSTERIORDB
from benchmarks.models import hierarchical, hierarchical_held_out, in_logdens
from benchmarks.models.hierarchical_peers import list_forms


@dataclass(frozen=True)
class BenchmarkCase:
    """One target.

    `source` is its data set in posteriordb, if it is read from there. `reference` is "exact" (draws), "quadrature", or
    the name of posteriordb's reference draws. `linear_normal` marks the normal linear regressions.
    """

    model: str
    prepare: Callable[..., dict]
    source: str | None = None
    reference: str | None = None
    linear_normal: bool = False
    # The forms in which peers may write a hierarchical model.
    forms: tuple[str | None, ...] = (None,)

    def is_available(self) -> bool:
        return self.source is None or POSTERIORDB.is_dir()

    def data(self) -> dict:
        if self.source is None:
            return self.prepare()
        raw = data.read_posteriordb("data", self.source)
        return self.prepare({key: np.array(value) if isinstance(value, list) else value for key, value in raw.items()})


def _build_known_case(model: str, **settings: float) -> BenchmarkCase:
    return BenchmarkCase(model, lambda: dict(settings), reference="exact")


def _build_hierarchical_case(model: str) -> BenchmarkCase:
    def prepare(*_) -> dict:
        return hierarchical.prepare_peer_data(model, in_logdens.HIERARCHICAL_BUILDERS[model]())

    return BenchmarkCase(model, prepare, hierarchical.SOURCES.get(model), forms=list_forms(model))


MAIN = {
    "closure": BenchmarkCase("closure", data.generate_closure, reference="quadrature"),
    "eight_schools": BenchmarkCase(
        "schools", data.prepare_eight_schools, "eight_schools", "eight_schools-eight_schools_noncentered"
    ),
    "kidiq": BenchmarkCase("kidiq", data.prepare_kidiq, "kidiq", "kidiq-kidscore_interaction", linear_normal=True),
    "diamonds": BenchmarkCase("diamonds", data.prepare_diamonds, "diamonds", "diamonds-diamonds", linear_normal=True),
    "arK": BenchmarkCase("autoregression", data.prepare_autoregression, "arK", "arK-arK", linear_normal=True),
    "garch": BenchmarkCase("garch", data.prepare_garch, "garch", "garch-garch11"),
    "gauss_mix": BenchmarkCase(
        "gauss_mix", data.prepare_gauss_mix, "low_dim_gauss_mix", "low_dim_gauss_mix-low_dim_gauss_mix"
    ),
    "wells": BenchmarkCase("logistic", data.prepare_wells, "wells_data", "quadrature"),
    "radon": BenchmarkCase("radon", data.prepare_radon, "radon_mn", linear_normal=True),
    "irt_2pl": BenchmarkCase("irt", data.prepare_irt, "irt_2pl"),
    "logistic": BenchmarkCase("logistic", data.generate_logistic),
    "ill_conditioned": _build_known_case("ill_conditioned_normal", dim=1000, spread=1000.0, correlation=0.5),
    "heavy_tails": _build_known_case("heavy_tails", dim=10, df=5.0),
}
# Data that the sampler and the fast paths are not tuned on.
HELD_OUT = {
    "poisson": BenchmarkCase("poisson", data.generate_poisson),
    "student": BenchmarkCase("student", data.generate_student),
    "grouped_logistic": BenchmarkCase("grouped_logistic", data.generate_grouped_logistic),
    "arma": BenchmarkCase("arma", data.generate_arma, reference="quadrature"),
    "gp": BenchmarkCase("gp", data.generate_gp, reference="quadrature"),
}
# NUTS is expected to diverge or to mix badly on these; they compare how samplers fail.
HARD = {
    "banana": _build_known_case("banana", dim=10, bend=1.0),
    "funnel": _build_known_case("funnel", dim=10, scale=3.0),
    "mixture": _build_known_case("mixture", dim=2, separation=8.0, weight=0.3),
}
# Generated data in the shapes of four of the real data sets, which take their place where posteriordb is absent.
SYNTHETIC = {
    "eight_schools_like": BenchmarkCase("schools", data.generate_eight_schools_like),
    "kidiq_like": BenchmarkCase("kidiq", data.generate_kidiq_like, reference="quadrature", linear_normal=True),
    "wells_like": BenchmarkCase("logistic", lambda: data.generate_logistic(3020, 5), reference="quadrature"),
    "radon_like": BenchmarkCase("radon", data.generate_radon_like, linear_normal=True),
}
HIERARCHICAL = {model: _build_hierarchical_case(model) for model in hierarchical.BUILDERS}
HIERARCHICAL_HELD_OUT = {model: _build_hierarchical_case(model) for model in hierarchical_held_out.BUILDERS}
GROUPS = {
    "main": MAIN,
    "held-out": HELD_OUT,
    "hard": HARD,
    "hierarchical": HIERARCHICAL,
    "hierarchical-held-out": HIERARCHICAL_HELD_OUT,
    "stand-ins": SYNTHETIC,
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}


def build_kernel(name: str):
    """The logdens kernel of a target, with its data bound."""
    return in_logdens.build_kernel(CASES[name].model, CASES[name].data())
