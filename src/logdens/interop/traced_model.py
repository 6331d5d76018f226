"""A NumPyro model traced once for each shape of its data, so that a site costs only the equations that it needs."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var, get_opaque_trace_state
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, Unit

from logdens.core.aliases import PyTree, TreeStructure
from logdens.core.precision import create_views, has_tracer
from logdens.distributions.domains import Domain
from logdens.distributions.scoring import compute_log_prob, get_prior_support, has_known_constant, is_proper
from logdens.interop.replay import Replay, Site, get_latent_names, get_site_distribution
from logdens.model.error_messages import broadcasts_to
from logdens.model.functions import find_tracers
from logdens.tracing.jaxprs import Atom, extract_jaxpr, filter_variables
from logdens.tracing.primitives import get_dtype, is_broadcast_or_reshape
from logdens.tracing.staging import get_abstract_values, stage_function


class TracedInput(NamedTuple):
    """A latent site, or a numeric argument of the model."""

    name: str
    is_latent: bool


@dataclass(frozen=True)
class SiteMetadata:
    """The properties of a site that abstract evaluation determines."""

    observed: bool | None  # None for a deterministic site.
    is_unscaled_density: bool = True  # Neither a factor nor scaled.
    normalized: bool = True
    argument: str | None = None  # The argument that the site observes unmodified.
    constant: ArrayLike | None = None  # The observed value, if it is a captured array.
    domain: Domain | None = None  # Of a latent site, if its bounds are constants.
    is_broadcast: bool = False  # The observed value is repeated over a plate.


class _Template(NamedTuple):
    """A pytree whose leaves are `constants`, except at the keys of `atoms`. With no `tree` it cannot be rebuilt."""

    tree: TreeStructure | None
    constants: Sequence[object]
    atoms: Mapping[int, Atom]


class TracedModel:
    """The sites of `replay` for data shaped like `data`. Each has the parts "fn", "scale" and "value"."""

    def __init__(self, replay: Replay, data: Mapping[str, ArrayLike]) -> None:
        integers = {name: value for name, value in data.items() if isinstance(value, int)}
        arrays = {name: value for name, value in data.items() if name not in integers}
        self.metadata: dict[str, SiteMetadata] = {}
        self._replay, self._memo = replay, threading.local()
        self._argument_indices: dict[str, list[int]] = {}
        templates: dict[tuple[str, str], _Template] = {}

        def collect_metadata(arrays: Mapping[str, ArrayLike], placeholder: jax.Array) -> dict[str, jax.Array]:
            sites = replay.trace_sites({}, {**arrays, **integers}, placeholder=placeholder)
            self.metadata.update({name: _get_site_metadata(site) for name, site in sites.items()})
            return {name: sites[name]["value"] for name in get_latent_names(sites)}

        def collect_tracers(values: Mapping[str, ArrayLike], arrays: Mapping[str, ArrayLike]) -> PyTree:
            for name, site in replay.trace_sites(values, {**arrays, **integers}).items():
                templates[name, "value"] = _create_template(site["value"])
                if site["type"] == "sample":
                    templates[name, "scale"] = _create_template(site["scale"])
                    templates[name, "fn"] = _create_distribution_template(site)
                    self._argument_indices[name] = _find_argument_indices(site["fn"], templates[name, "fn"])
            return {key: template.atoms for key, template in templates.items()}

        latents = jax.eval_shape(collect_metadata, *get_abstract_values((arrays, 0.0)))
        traced = stage_function(collect_tracers, latents, arrays)
        jaxpr = traced.code.jaxpr
        atoms = jax.tree.unflatten(traced.code.result, jaxpr.outvars)
        self._templates = {key: template._replace(atoms=atoms[key]) for key, template in templates.items()}
        self._constants = dict(zip(jaxpr.invars, traced.arrays, strict=False))
        inputs = [
            *(TracedInput(name, True) for name in sorted(latents)),
            *(TracedInput(name, False) for name in sorted(arrays)),
        ]
        self._variables = dict(zip(inputs, jaxpr.invars[len(traced.arrays) :], strict=True))
        self._equations = jaxpr.eqns
        self._producers = {var: index for index, eqn in enumerate(jaxpr.eqns) for var in eqn.outvars}
        self._sources = {var: frozenset([each]) for each, var in self._variables.items()}
        for eqn in jaxpr.eqns:
            self._sources.update(dict.fromkeys(eqn.outvars, self._get_sources(eqn.invars)))

    def find_inputs(self, site: str, *parts: str) -> frozenset[TracedInput]:
        """Return the inputs from which `parts` of `site` are computed."""
        templates = [self._templates[site, part] for part in parts if (site, part) in self._templates]
        return self._get_sources([atom for template in templates for atom in template.atoms.values()])

    def find_latents(self, site: str, *parts: str) -> set[str]:
        """Return the latent sites among `find_inputs(site, *parts)`."""
        return {each.name for each in self.find_inputs(site, *parts) if each.is_latent}

    def evaluate_part(
        self, site: str, part: str, latents: Mapping[str, ArrayLike], data: Mapping[str, ArrayLike]
    ) -> PyTree:
        """Return one part of `site`, given the data and the latent sites that it depends on."""
        template = self._templates[site, part]
        if template.tree is None:
            replayed = self._replay.trace_sites(latents, data, until=site)[site]
            return get_site_distribution(replayed) if part == "fn" else replayed[part]
        sources = self.find_inputs(site, part)
        inputs = {self._variables[each]: (latents if each.is_latent else data)[each.name] for each in sources}
        values = dict(zip(template.atoms, self._evaluate_atoms(list(template.atoms.values()), inputs), strict=True))
        leaves = [values.get(index, leaf) for index, leaf in enumerate(create_views(list(template.constants)))]
        return jax.tree.unflatten(template.tree, leaves)

    def describe_arguments(self, site: str) -> Iterator[object | TracedInput | list[TracedInput]]:
        """For each argument of the site's family: its constant value, the input that it is, or the inputs it uses."""
        template = self._templates[site, "fn"]
        for index in self._argument_indices[site]:
            atom = template.atoms.get(index)
            while isinstance(atom, Var) and atom in self._producers:
                eqn = self._equations[self._producers[atom]]
                if not (is_broadcast_or_reshape(eqn) or eqn.primitive.name == "convert_element_type"):
                    break
                atom = eqn.invars[0]
            if atom is None or isinstance(atom, Literal):
                yield _unwrap_scalar(template.constants[index] if atom is None else atom.val)
            elif sources := sorted(self._get_sources([atom])):
                yield sources if atom in self._producers else sources[0]
            else:
                yield _unwrap_scalar(self._constants.get(atom, atom.aval))

    def _get_sources(self, atoms: Sequence[Atom]) -> frozenset[TracedInput]:
        return frozenset[TracedInput]().union(*(self._sources.get(var, ()) for var in filter_variables(atoms)))

    def _evaluate_atoms(self, atoms: Sequence[Atom], inputs: Mapping[Var, ArrayLike]) -> list[jax.Array]:
        """Evaluate `atoms`. Sites that are evaluated in one trace, at the same inputs, share intermediate values."""
        memo, state = self._memo, get_opaque_trace_state()
        if getattr(memo, "state", None) != state or any(memo.values.get(var, x) is not x for var, x in inputs.items()):
            memo.state, memo.values = state, {var: create_views(array) for var, array in self._constants.items()}
        values = memo.values
        values.update(inputs)
        indices, known, pending = set[int](), dict[Var, ArrayLike](), filter_variables(atoms)
        while pending:
            if (var := pending.pop()) in values:
                known[var] = jnp.asarray(values[var], get_dtype(var)) if var in inputs else values[var]
            elif self._producers[var] not in indices:
                indices.add(self._producers[var])
                pending += filter_variables(self._equations[self._producers[var]].invars)
        equations = [self._equations[index] for index in sorted(indices)]
        outputs = [var for eqn in equations for var in eqn.outvars]
        results = jax.core.eval_jaxpr(extract_jaxpr(equations, list(known), [*outputs, *atoms]), (), *known.values())
        values.update(zip(outputs, results, strict=False))
        return list(map(jnp.asarray, results[len(outputs) :]))


def compute_site_log_density(distribution: Distribution, value: ArrayLike, scale: ArrayLike | None) -> jax.Array:
    """Return a site's log-density, element by element."""
    log_densities = distribution.log_prob(value) if _is_factor(distribution) else compute_log_prob(distribution, value)
    return jnp.asarray(log_densities if scale is None else scale * log_densities)


def _unwrap_scalar(value: object) -> object:
    """NumPyro gives a scalar argument the rank of the others."""
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value


def _is_factor(distribution: Distribution) -> bool:
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    return isinstance(distribution, Unit)


def _create_template(value: PyTree) -> _Template:
    leaves, tree = jax.tree.flatten(value)
    tracers = {index: leaf for index, leaf in enumerate(leaves) if has_tracer(leaf)}
    return _Template(tree, [False if index in tracers else leaf for index, leaf in enumerate(leaves)], tracers)


def _create_distribution_template(site: Site) -> _Template:
    """A user's class may hold tracers that are not leaves, so its site is replayed. Its density shows what it reads."""
    distribution, foreign = get_site_distribution(site), list[object]()

    def record_outer_tracer(node: object) -> bool:
        is_array = isinstance(node, jax.Array | np.ndarray | np.generic)
        is_container = node is None or isinstance(node, int | float | tuple | list | dict)
        if is_foreign := not (is_array or is_container or type(node).__module__.startswith(("numpyro.", "logdens."))):
            foreign.append(node)
        return is_foreign

    jax.tree.leaves(distribution, is_leaf=record_outer_tracer)
    if not foreign:
        return _create_template(distribution)
    log_density = compute_site_log_density(distribution, jnp.zeros_like(site["value"]), None)
    # The end of the trace replaces these tracers by their atoms.
    tracers: list[Any] = [log_density, *find_tracers(distribution)]
    return _Template(None, [], dict(enumerate(tracers)))


def _find_argument_indices(distribution: Distribution, template: _Template) -> list[int]:
    """The leaves of `template` that are the arguments of the innermost family of `distribution`."""
    while not distribution.arg_constraints and hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    leaves = [template.atoms.get(index, leaf) for index, leaf in enumerate(template.constants)]
    arguments = [vars(distribution).get(name) for name in distribution.arg_constraints]
    indices = (next((index for index, leaf in enumerate(leaves) if leaf is each), None) for each in arguments)
    return [index for index in indices if index is not None]


def _get_site_metadata(site: Site) -> SiteMetadata:
    if site["type"] == "deterministic":
        return SiteMetadata(None)
    value, observed, distribution = site["value"], site["is_observed"], site["fn"]
    is_unscaled_density = site["scale"] is None and not _is_factor(distribution)
    support = None if observed else get_prior_support(distribution)
    return SiteMetadata(
        observed,
        is_unscaled_density,
        is_unscaled_density and (observed or (has_known_constant(distribution) and is_proper(distribution))),
        site["argument"],
        value if observed and not has_tracer(value) else None,
        None if support is None or has_tracer(support) else Domain(support, jnp.shape(value)),
        observed and bool(site["cond_indep_stack"]) and not broadcasts_to(distribution.shape(), jnp.shape(value)),
    )
