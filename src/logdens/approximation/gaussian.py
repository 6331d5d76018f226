"""The base class of Gaussian approximations: constrained draws, and importance weights as a diagnostic."""

import math
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
from scipy import special

from logdens.core.options import create_generator, require_integer
from logdens.core.precision import in_float64
from logdens.core.tables import Table, Tabular, format_rounded
from logdens.marginalization.marginalize import add_effect_draws
from logdens.model.draws import evaluate_chunks, map_draws
from logdens.model.kernel import Kernel
from logdens.model.target import Target
from logdens.model.trees import attach_trees
from logdens.optimization.mode_search import ModeSearch, extend_search, search_modes
from logdens.results.diagnostics import get_pareto_limit, psis

# Pareto k then has an sd of about 0.1.
IMPORTANCE_DRAWS = 4096
# Noise is drawn in blocks of this many numbers, so that memory does not grow with the dimension.
_BLOCK_VALUES = 2**21
# A normal covers its nearest mode, and any within this many sds. It is inadequate if it misses more than this mass.
_COVERED_DISTANCE, _MAX_MISSED_MASS = 3.0, 0.01


@in_float64
def evaluate_log_densities(target: Target, points: np.ndarray) -> np.ndarray:
    """The log-density at each row of `points`, with `-inf` where it is undefined."""
    values = np.concatenate([chunk for _, chunk in evaluate_chunks(target.log_density, points)])
    return np.where(np.isnan(values), -np.inf, values)


def apply_root[Array: (np.ndarray, jax.Array)](root: np.ndarray | Array, noise: Array) -> Array:
    """Rows of `noise` times a root of a covariance: a matrix, or a vector that stands for a diagonal one."""
    return noise @ root.T if root.ndim == 2 else noise * root


@dataclass(frozen=True, eq=False, repr=False)
class Gaussian(Tabular):
    """A normal distribution over the coordinates of `kernel.unconstrained()`, centred on `location`, `(dim,)`."""

    kernel: Kernel
    location: np.ndarray
    _root: np.ndarray
    _log_volume: float

    @property
    def covariance(self) -> np.ndarray:
        """The covariance of the unconstrained coordinates, `(dim, dim)`."""
        return self._root @ self._root.T if self._root.ndim == 2 else np.diag(self._root**2)

    @in_float64
    def sample(self, n: int, *, seed: int | None = None) -> dict[str, np.ndarray]:
        """`n` independent draws of the parameters and derived quantities as constrained values, each `(n, ...)`."""
        rng = create_generator(seed)
        noise = rng.standard_normal((1, require_integer("n", n), len(self.location)))
        draws = map_draws(self._target.constrain, self.location + apply_root(self._root, noise))
        if self.kernel.model.discrete_names:
            draws = add_effect_draws(self.kernel, draws, rng)
        names = [*self.kernel.structure.parameters, *self.kernel.structure.derived]
        return attach_trees({name: draws[name][0] for name in names if name in draws}, self.kernel.structure.trees)

    @cached_property
    def pareto_k(self) -> float:
        """The tail shape of the importance weights. Above 0.7 the approximation misses much of the posterior."""
        return psis(self._log_weights)[1]

    @cached_property
    def missed_mass(self) -> float:
        """The approximate probability of the modes that the search found and that this normal does not cover."""
        if not len(self.location) or len(modes := self._search.modes) < 2:
            return 0.0
        offsets = np.array([mode.position - self.location for mode in modes])
        whitened = np.linalg.solve(self._root, offsets.T).T if self._root.ndim == 2 else offsets / self._root
        distances = np.linalg.norm(whitened, axis=1)
        is_missed = distances > max(_COVERED_DISTANCE, distances.min())
        return float(special.softmax([mode.log_mass for mode in modes])[is_missed].sum())

    def describe_missed_modes(self) -> str | None:
        """Return a sentence on the other modes if they hold over 1% of the mass, and otherwise None."""
        if self.missed_mass <= _MAX_MISSED_MASS:
            return None
        first, second = self._search.modes[:2]
        name = self._target.names[int(np.argmax(np.abs(first.position - second.position) / self._sds))]
        return (
            f"The posterior has several modes, which differ most in {name!r}, and one normal misses about "
            f"{self.missed_mass:.0%} of their mass."
        )

    @cached_property
    @in_float64
    def _search(self) -> ModeSearch:
        """The mode search, extended from `location` if that is near none of its modes."""
        density = self.kernel.unconstrained()
        search = search_modes(density)
        if all(np.square(mode.whiten_points(self.location[None])).sum() > density.dim for mode in search.modes):
            return extend_search(search, density.target, self.location[None]) if search.modes else search
        return search

    @property
    def _sds(self) -> np.ndarray:
        return np.linalg.norm(self._root, axis=1) if self._root.ndim == 2 else self._root

    @property
    def _target(self) -> Target:
        return self.kernel.unconstrained().target

    @cached_property
    def _log_weights(self) -> np.ndarray:
        return self._compute_log_weights(math.inf)

    def _compute_log_weights(self, df: float) -> np.ndarray:
        """Log importance weights of draws from this normal, or from the Student-t with its location and scale."""
        rng, dim, weights = np.random.default_rng(0), len(self.location), []
        blocks = math.ceil(IMPORTANCE_DRAWS * max(dim, 1) / _BLOCK_VALUES)
        for _ in range(blocks):
            noise = rng.standard_normal((math.ceil(IMPORTANCE_DRAWS / blocks), dim))
            if df == math.inf:
                log_proposal = -(np.sum(noise**2, axis=1) + dim * math.log(2 * math.pi)) / 2
            else:
                noise *= np.sqrt(df / rng.chisquare(df, (len(noise), 1)))
                constant = math.lgamma((df + dim) / 2) - math.lgamma(df / 2) - dim / 2 * math.log(df * math.pi)
                log_proposal = constant - (df + dim) / 2 * np.log1p(np.sum(noise**2, axis=1) / df)
            weights.append(
                evaluate_log_densities(self._target, self.location + apply_root(self._root, noise)) - log_proposal
            )
        return np.concatenate(weights) + self._log_volume

    def _build_summary_table(self, title: str) -> Table:
        rows = [
            [name, format_rounded(centre, sd / 10), format_rounded(sd, sd / 10)]
            for name, centre, sd in zip(self._target.names, self.location, self._sds, strict=True)
        ]
        is_unreliable = self.pareto_k > get_pareto_limit(IMPORTANCE_DRAWS)
        advice = ": the approximation misses much of the posterior. Use ld.sample." if is_unreliable else "."
        notes = [f"Pareto k is {self.pareto_k:.2f}{advice}", *filter(None, [self.describe_missed_modes()])]
        return Table(["unconstrained", "mean", "sd"], rows, title, notes)
