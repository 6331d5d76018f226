"""The targets' data, in one form for every sampler: NumPy arrays and Python numbers by name, with indices from 0.

Functions that take `raw` reshape a posteriordb data set. The others generate their data from a fixed seed.
"""

import json
import os
import zipfile
from pathlib import Path

import numpy as np

from benchmarks.measure import ROOT

# Third-party data sets, which the repository cannot hold.
DATA_DIRECTORY = Path(os.environ.get("LOGDENS_DATA", ROOT / "build" / "data"))
POSTERIORDB = DATA_DIRECTORY / "posteriordb"


def read_posteriordb(kind: str, name: str):
    """One zipped JSON file of the posteriordb checkout; `kind` is "data" or "draws"."""
    subdirectory = {"data": "data/data", "draws": "reference_posteriors/draws/draws"}[kind]
    with zipfile.ZipFile(POSTERIORDB / "posterior_database" / subdirectory / f"{name}.json.zip") as archive:
        return json.loads(archive.read(f"{name}.json"))


def pack_regression(X, y, **more):
    return {"N": len(y), "K": X.shape[1], "X": np.ascontiguousarray(X, float), "y": y, **more}


def prepare_eight_schools(raw):
    return {"J": raw["J"], "y": raw["y"].astype(float), "se": raw["sigma"].astype(float)}


def prepare_kidiq(raw):
    school, iq = raw["mom_hs"], raw["mom_iq"]
    return pack_regression(
        np.column_stack([np.ones(raw["N"]), school, iq, school * iq]), raw["kid_score"].astype(float)
    )


def prepare_diamonds(raw):
    X = raw["X"][:, 1:]
    return pack_regression(X - X.mean(axis=0), raw["Y"])


def prepare_autoregression(raw):
    y, order = raw["y"], raw["K"]
    return pack_regression(np.column_stack([y[order - lag : -lag] for lag in range(1, order + 1)]), y[order:])


def prepare_garch(raw):
    return {"N": raw["T"], "y": raw["y"], "sigma1": raw["sigma1"]}


def prepare_gauss_mix(raw):
    return {"N": raw["N"], "y": raw["y"]}


def prepare_wells(raw):
    distance, arsenic = raw["dist"] / 100, raw["arsenic"]
    columns = [np.ones(raw["N"]), distance, arsenic, raw["educ"] / 4, distance * arsenic]
    return pack_regression(np.column_stack(columns), raw["switched"])


def prepare_radon(raw):
    X = np.column_stack([raw["log_uppm"], raw["floor_measure"]])
    return pack_regression(X, raw["log_radon"], J=raw["J"], group=raw["county_idx"] - 1)


def prepare_irt(raw):
    return {"K": raw["I"], "J": raw["J"], "y": raw["y"]}


def generate_closure():
    return {"N": 4, "y": np.array([0.2, 0.9, -0.1, 1.0])}


def _generate_design(rows, columns, seed):
    """A generator, an intercept with covariates of correlation 0.2, and a linear predictor of about unit variance."""
    generator = np.random.default_rng(seed)
    X = generator.standard_normal((rows, columns))
    X += 0.5 * X[:, :1]
    X[:, 0] = 1.0
    return generator, X, X @ generator.normal(0, columns**-0.5, columns)


def generate_logistic(rows=20_000, columns=25):
    generator, X, predictor = _generate_design(rows, columns, seed=1)
    return pack_regression(X, (generator.logistic(predictor) > 0).astype(int))


def generate_poisson():
    generator, X, predictor = _generate_design(1000, 8, seed=2)
    return pack_regression(X, generator.poisson(np.exp(predictor)))


def generate_student():
    generator, X, predictor = _generate_design(1000, 5, seed=3)
    return pack_regression(X, predictor + 0.7 * generator.standard_t(4, len(X)))


def generate_grouped_logistic(rows=1000, groups=40):
    generator, X, predictor = _generate_design(rows, 3, seed=4)
    group = generator.integers(groups, size=rows)
    effects = generator.normal(0, 0.8, groups)
    return pack_regression(X, (generator.logistic(predictor + effects[group]) > 0).astype(int), J=groups, group=group)


def generate_radon_like(rows=919, groups=85):
    generator, X, predictor = _generate_design(rows, 3, seed=7)
    group = generator.choice(groups, size=rows, p=generator.dirichlet(np.ones(groups)))
    y = generator.normal(predictor + generator.normal(0, 0.2, groups)[group], 0.75)
    return pack_regression(X[:, 1:], y, J=groups, group=group)


def generate_kidiq_like(rows=434):
    generator = np.random.default_rng(9)
    school, iq = generator.random(rows) < 0.8, generator.normal(100, 15, rows)
    score = generator.normal(25 + 6 * school + 0.55 * iq, 18)
    return prepare_kidiq({"N": rows, "mom_hs": school, "mom_iq": iq, "kid_score": score})


def generate_eight_schools_like():
    generator = np.random.default_rng(8)
    se = generator.uniform(9, 18, 8)
    return {"J": 8, "y": generator.normal(generator.normal(5, 4, 8), se), "se": se}


def generate_arma():
    shocks = np.random.default_rng(5).normal(0, 0.5, 200)
    y = shocks + 0.25
    for t in range(1, len(y)):
        y[t] = 0.1 + 0.6 * y[t - 1] + 0.3 * shocks[t - 1] + shocks[t]
    return {"N": len(y), "y": y}


def generate_gp():
    generator = np.random.default_rng(6)
    x = np.sort(generator.uniform(0, 10, 25))
    return {"N": len(x), "x": x, "y": generator.normal(np.sin(x) + 0.3 * np.cos(2 * x), 0.3)}
