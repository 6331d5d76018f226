"""Conversion of a kernel to a NumPyro model."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpyro

from logdens.core.precision import create_views
from logdens.model import queries
from logdens.model.kernel import Kernel, require_kernel
from logdens.model.scope import Scope


def to_numpyro(kernel: Kernel) -> Callable[..., None]:
    """Convert a kernel to a NumPyro model with the same log-density, which runs at the caller's precision.

    Parameters and observed data are sample sites, derived quantities deterministic sites, and raw or tempered terms
    factors.

    Args:
        kernel: The kernel to convert.

    Returns:
        A model function. Its keyword arguments replace data; `y=None` leaves `y` unobserved, as `Predictive` requires.
    """
    require_kernel(kernel, "to_numpyro")

    def numpyro_model(**data: object) -> None:
        unobserved = [name for name in kernel.structure.observed if name in data and data[name] is None]
        data = {name: value for name, value in data.items() if name not in unobserved}
        model = (kernel.given(**data) if data else kernel).model
        structure = model.structure
        scope = Scope(structure, jax.tree.map(jnp.asarray, create_views(model.inputs)), model.verified)

        def sample_prior(name: str) -> jax.Array:
            return numpyro.sample(
                name, scope.get_prior(name).mask(False) if name in tempered else scope.get_prior(name)
            )

        tempered = model.inputs.weights
        scope.source = sample_prior
        parameters = {name: scope.get_value(name) for name in structure.parameters}
        for name in structure.derived:
            if not name.startswith("_"):
                numpyro.deterministic(name, scope.get_value(name))
        for term in structure.summands:
            if term.name in unobserved:
                numpyro.sample(term.name, scope.get_distribution(term).expand(model.term_metadata[term.name].shape))
            elif term.kind == "likelihood" and model.has_missing:
                # Only the traced form keeps the NaN of masked rows out of the gradient.
                totals = model.stage_differentiable(queries.compute_term_totals, model.example)(parameters)
                numpyro.factor(f"{term.name}_log_density", totals[term.name])
            elif term.raw or term.name in tempered:
                numpyro.factor(f"{term.name}_log_density", scope.compute_total(term))
            elif term.observes:
                numpyro.sample(term.name, scope.get_distribution(term), obs=scope.get_observations(term))

    return numpyro_model
