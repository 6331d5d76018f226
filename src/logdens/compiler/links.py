"""Log-densities of likelihoods with a logit or log link, computed from the predictor.

`sigmoid(t)` rounds to 1 from t = 37 and `exp(t)` underflows below t = -708, although the log-likelihood is finite. A
distribution receives only the rounded argument, so `score_with_link` marks its log-density in the trace, and
`stabilize_links` replaces it after tracing, when the equations that produce the argument can be inspected.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var
from jax.interpreters import ad, batching, mlir
from numpyro.distributions import Distribution

from logdens.compiler.graph import EquationGraph, Factorization, read_factor
from logdens.distributions.counts import NegativeBinomial2, Poisson
from logdens.distributions.scoring import compute_log_prob, get_element_mask
from logdens.distributions.trials import BernoulliLogits, BernoulliProbs, BinomialLogits, BinomialProbs
from logdens.distributions.wrappers import Expanded, Independent, Masked
from logdens.tracing.interpreter import AtomReader
from logdens.tracing.jaxprs import Atom, extract_jaxpr
from logdens.tracing.primitives import get_shape
from logdens.tracing.staging import Code, Staged, stage_function

_LINKED_ARGUMENTS = {BernoulliProbs: "probs", BinomialProbs: "probs", Poisson: "rate", NegativeBinomial2: "mean"}
_LOGIT_FAMILIES = {BernoulliProbs: BernoulliLogits, BinomialProbs: BinomialLogits}


@dataclass(frozen=True)
class LogitLink:
    """A probability that equals `sigmoid(sign * predictor)`."""

    predictor: Atom
    sign: int

    @property
    def atoms(self) -> list[Atom]:
        return [self.predictor]


@dataclass(frozen=True)
class LogLink:
    """A mean that equals `exposure` multiplied by the exponential of the sum of `predictors`."""

    predictors: Sequence[Atom]
    exposure: Factorization

    @property
    def atoms(self) -> list[Atom]:
        return [*self.predictors, *self.exposure.multipliers, *self.exposure.divisors]

    def clamp_mean(self, mean: jax.Array, read: AtomReader) -> tuple[jax.Array, jax.Array]:
        """Return `mean` raised to a lower bound, and the log of the ratio of the exact mean to that result.

        Below the bound, a count's log-probability is `count * log(mean)` plus a constant, to within the bound.
        """
        # The second derivative in the mean divides by its square, which must not underflow.
        lower_bound = float(jnp.finfo(jnp.result_type(mean)).tiny) ** 0.25
        exposure = self.exposure.compute_coefficient(read)
        log_exposure = jnp.log(jnp.where(exposure > 0, exposure, 1.0)) - jnp.log(lower_bound)
        log_ratio = sum((read_factor(atom, read) for atom in self.predictors), log_exposure)
        is_clamped = (mean < lower_bound) & (exposure > 0)
        return jnp.where(is_clamped, lower_bound, mean), jnp.where(is_clamped, log_ratio, 0.0)


def match_logit_link(graph: EquationGraph, probs: Atom) -> LogitLink | None:
    """Match `probs` with `sigmoid(t)`, `1 / (1 + exp(t))`, `exp(t) / (1 + exp(t))`, or 1 minus one of these."""

    def is_one(atom: Atom) -> bool:
        source = graph.get_source(atom)
        return isinstance(source, Literal) and not get_shape(source) and source.val == 1

    if operands := graph.get_operands(probs, "logistic"):
        return LogitLink(operands[0], 1)
    if (operands := graph.get_operands(probs, "sub")) and is_one(operands[0]):
        complement = match_logit_link(graph, operands[1])
        return complement and LogitLink(complement.predictor, -complement.sign)
    quotient = graph.get_operands(probs, "div")
    addends = graph.get_operands(quotient[1], "add") if quotient else ()
    for first, second in zip(addends, addends[::-1], strict=True):
        if is_one(first) and (exponent := graph.get_operands(second, "exp")):
            if is_one(quotient[0]):
                return LogitLink(exponent[0], -1)
            if any(atom is exponent[0] for atom in graph.get_operands(quotient[0], "exp")):
                return LogitLink(exponent[0], 1)
    return None


def match_log_link(graph: EquationGraph, mean: Atom) -> LogLink | None:
    """Match `mean` with a product or quotient that has an exponential in its numerator."""
    predictors, multipliers, divisors = [], [], []
    pending, expanded = [mean], set()
    while pending:
        atom = graph.get_source(pending.pop())
        if operands := graph.get_operands(atom, "exp"):
            predictors.append(operands[0])
        elif id(atom) in expanded:  # Repeated squaring would otherwise take exponential time.
            multipliers.append(atom)
        elif operands := graph.get_operands(atom, "mul"):
            pending += operands
        elif operands := graph.get_operands(atom, "div"):
            pending.append(operands[0])
            divisors.append(operands[1])
        else:
            multipliers.append(atom)
        expanded.add(id(atom))
    return LogLink(predictors, Factorization(None, multipliers, divisors)) if predictors else None


def get_base_distribution(distribution: Distribution) -> Distribution:
    """Return the distribution inside any `expand`, `to_event` and `mask`."""
    while type(distribution) in (Expanded, Independent, Masked):
        distribution = distribution.base_dist
    return distribution


def score_with_link(distribution: Distribution, value: jax.Array, verified: Collection[str] = ()) -> jax.Array:
    """Return `score(distribution, value, verified)`, marked for `stabilize_links` if the family can have a link."""
    log_densities, base = compute_log_prob(distribution, value, verified), get_base_distribution(distribution)
    argument = getattr(base, _LINKED_ARGUMENTS[type(base)]) if type(base) in _LINKED_ARGUMENTS else None
    if not isinstance(argument, jax.core.Tracer):
        return log_densities
    leaves, structure = jax.tree.flatten((distribution, value))
    settings = {"family": type(base), "structure": structure, "verified": tuple(sorted(verified))}
    return _marker.bind(log_densities, argument, *leaves, **settings)


def stabilize_links(function: Staged) -> Staged:
    """Return `function` with its marked log-densities computed from their predictors, and with no markers."""
    jaxpr = rewrite_links(function.code.jaxpr)
    return function if jaxpr is function.code.jaxpr else Staged(Code(jaxpr, function.code.result), function.arrays)


def rewrite_links(jaxpr: Jaxpr) -> Jaxpr:
    """Apply `stabilize_links` to a flat jaxpr. One with no markers is returned as it is."""
    if not any(eqn.primitive is _marker for eqn in jaxpr.eqns):
        return jaxpr
    graph = EquationGraph(jaxpr.eqns)
    equations: list[JaxprEqn] = []
    substitutions: dict[Var, Atom] = {}

    def substitute_atoms(atoms: Sequence[Atom]) -> list[Atom]:
        return [atom if isinstance(atom, Literal) else substitutions.get(atom, atom) for atom in atoms]

    for eqn in jaxpr.eqns:
        if eqn.primitive is not _marker:
            equations.append(eqn.replace(invars=substitute_atoms(eqn.invars)))
            continue
        match_link = match_logit_link if eqn.params["family"] in _LOGIT_FAMILIES else match_log_link
        output = eqn.invars[0]
        if link := match_link(graph, eqn.invars[1]):
            atoms = [*eqn.invars[2:], *link.atoms]
            replacement = stage_function(
                functools.partial(_score_from_predictor, eqn, link), *(atom.aval for atom in atoms)
            )
            assert not replacement.arrays, "Every array is an operand of the marker."
            inner = replacement.code.jaxpr
            substitutions.update(zip(inner.invars, substitute_atoms(atoms), strict=True))
            equations += [each.replace(invars=substitute_atoms(each.invars)) for each in inner.eqns]
            output = inner.outvars[0]
        substitutions[eqn.outvars[0]] = substitute_atoms([output])[0]
    return extract_jaxpr(equations, jaxpr.invars, substitute_atoms(jaxpr.outvars))


def _score_from_predictor(marker: JaxprEqn, link: LogitLink | LogLink, *operands: jax.Array) -> jax.Array:
    """Compute the output of `marker` from `operands`: the leaves of its distribution and value, then `link.atoms`."""
    structure, family = marker.params["structure"], marker.params["family"]
    distribution, value = jax.tree.unflatten(structure, operands[: structure.num_leaves])
    link_values = dict(zip(map(id, link.atoms), operands[structure.num_leaves :], strict=True))

    def read_atom(atom: Atom) -> jax.Array:
        return link_values[id(atom)]

    arguments = get_base_distribution(distribution).get_args()
    argument = arguments.pop(_LINKED_ARGUMENTS[family])
    if isinstance(link, LogitLink):
        logits = jnp.broadcast_to(link.sign * read_factor(link.predictor, read_atom), argument.shape)
        base = _LOGIT_FAMILIES[family](logits=logits.astype(argument.dtype), **arguments)
        return compute_log_prob(_replace_base(distribution, base), value, marker.params["verified"])
    mean, log_ratio = link.clamp_mean(argument, read_atom)
    base = family(**arguments, **{_LINKED_ARGUMENTS[family]: mean})
    mask = get_element_mask(distribution)
    counts = value if mask is None else jnp.where(mask, value, 0)
    corrections = counts * jnp.where(counts > 0, log_ratio, 0.0)
    correction = corrections.sum(tuple(range(-distribution.event_dim, 0)))
    log_densities = compute_log_prob(_replace_base(distribution, base), value, marker.params["verified"])
    return log_densities + jnp.where(log_densities == -jnp.inf, 0.0, correction).astype(log_densities.dtype)


def _replace_base(distribution: Distribution, base: Distribution) -> Distribution:
    original = get_base_distribution(distribution)
    return jax.tree.map(
        lambda node: base if node is original else node, distribution, is_leaf=lambda node: node is original
    )


def _get_first[T](first: T, *others: object, **params: object) -> T:
    return first


# The identity in its first operand. The others are the linked argument, and the leaves of the distribution and value.
_marker = Primitive("linked_log_density")
_marker.def_impl(_get_first)
_marker.def_abstract_eval(_get_first)
mlir.register_lowering(_marker, lambda context, first, *others, **params: [first])
ad.primitive_jvps[_marker] = lambda primals, tangents, **params: (primals[0], tangents[0])
batching.primitive_batchers[_marker] = lambda operands, axes, **params: (operands[0], axes[0])
