"""Running a NumPyro model at given values, to read its sites."""

import contextlib
import inspect
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import Distribution

from logdens.core.errors import ModelError
from logdens.model.closure_snapshot import Snapshot

# A NumPyro message, whose values have a different type for each key.
type Site = Mapping[str, Any]


class _StopReplay(Exception):
    """Stops the model after the requested site."""


class _TraceUntil(handlers.trace):
    def __init__(self, last_site: str | None) -> None:
        super().__init__()
        self._last_site = last_site

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        super().postprocess_message(msg)
        if msg["type"] in ("sample", "deterministic") and msg["name"] == self._last_site:
            raise _StopReplay


class Replay:
    """A model with its arguments. `data` holds the numeric ones, by name, which each run may replace.

    The arguments named in `static` are never replaced, so the model can read their values with NumPy or Python.
    With `is_eager`, JAX computes on concrete values at once, so that `int(jnp.max(group))` works too. Discrete
    latent sites have the dtype `integer_dtype`.
    """

    def __init__(
        self,
        model: Callable[..., object],
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
        static: Collection[str] = (),
        is_eager: bool = False,
        integer_dtype: type = int,
    ) -> None:
        signature = inspect.signature(model)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ModelError(f"The NumPyro model cannot be called with these arguments: {error}.") from error
        parameters = list(signature.parameters.values())[: len(bound.args)]
        self._positional = [each.name for each in parameters if each.kind < inspect.Parameter.VAR_POSITIONAL]
        named = {**dict(zip(self._positional, bound.args, strict=False)), **bound.kwargs}
        self.data = {name: value for name, value in named.items() if _is_numeric(value)}
        self.static, self._is_eager = frozenset(static), is_eager
        self._integer_dtype = integer_dtype
        # Inside a trace, even the maximum of a concrete JAX array is a tracer.
        named |= {name: np.asarray(named[name]) for name in static if isinstance(named[name], jax.Array)}
        named |= dict.fromkeys(self.data.keys() - self.static)
        variadic = bound.args[len(self._positional) :]
        self._snapshot = Snapshot(model, getattr(model, "__name__", "model"), (named, variadic))

    def trace_sites(
        self,
        values: Mapping[str, ArrayLike],
        data: Mapping[str, ArrayLike],
        until: str | None = None,
        placeholder: ArrayLike = np.nan,
    ) -> dict[str, Site]:
        """The sample and deterministic sites, up to `until`. A latent site that is not in `values` takes `placeholder`.

        Each site has the additional key "argument": the name of the numeric argument that is its value, or None.
        """

        def get_site_value(site: Site) -> ArrayLike | None:
            if site["type"] != "sample" or site["is_observed"]:
                return None
            if (value := values.get(site["name"])) is None:
                value = jnp.full(site["fn"].shape(site["kwargs"]["sample_shape"]), placeholder, float)
            return jnp.asarray(value, self._integer_dtype) if site["fn"].support.is_discrete else value

        trace_handler = _TraceUntil(until)
        with self._snapshot.restore_copy() as (model, (named, variadic)):
            named |= {name: value for name, value in data.items() if name not in self.static}
            args = [*map(named.__getitem__, self._positional), *variadic]
            kwargs = {name: value for name, value in named.items() if name not in self._positional}
            with (
                contextlib.suppress(_StopReplay),
                jax.ensure_compile_time_eval() if self._is_eager else contextlib.nullcontext(),
                handlers.block(),
                trace_handler,
                handlers.seed(rng_seed=0),
                handlers.substitute(substitute_fn=get_site_value),
            ):
                model(*args, **kwargs)
        arrays = {id(named[name]): name for name in reversed(self.data) if not isinstance(named[name], int)}
        for name, site in trace_handler.trace.items():
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                raise ModelError(f"The plate {name!r} subsamples, so its density is random. Remove subsample_size.")
        return {
            name: {**site, "argument": arrays.get(id(site["value"]))}
            for name, site in trace_handler.trace.items()
            if site["type"] in ("sample", "deterministic")
        }


def get_latent_names(sites: Mapping[str, Site]) -> Collection[str]:
    """Return the names of the unobserved sample sites."""
    return [name for name, site in sites.items() if site["type"] == "sample" and not site["is_observed"]]


def get_site_distribution(site: Site) -> Distribution:
    """A sample site's distribution, with its `sample_shape`."""
    shape = (site.get("kwargs") or {}).get("sample_shape")
    return site["fn"].expand_by(shape) if shape else site["fn"]


def _is_numeric(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_numeric, value))
    if isinstance(value, numbers.Real):
        return True
    return (
        hasattr(value, "dtype")
        and hasattr(value, "shape")
        and (hasattr(value, "to_numpy") or np.dtype(value.dtype).kind in "biuf")
    )
