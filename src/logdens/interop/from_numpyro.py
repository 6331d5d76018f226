"""Conversion of a NumPyro model to a kernel."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import jax
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from logdens.core.cache import Cache, get_signature
from logdens.core.errors import DataError, LogdensError, ModelError, format_names
from logdens.core.precision import has_tracer, in_float64
from logdens.interop.replay import Replay
from logdens.interop.traced_model import TracedInput, TracedModel, compute_site_log_density
from logdens.model.audit import create_static_data_error
from logdens.model.constructors import from_terms
from logdens.model.data import convert_data
from logdens.model.kernel import Kernel
from logdens.model.terms import Term

# Training and prediction data, at two precisions, plus a margin.
_MAX_TRACE_COUNT = 8
# What a term computes, and the parts of its site that this needs.
type _Result = Literal["distribution", "value", "log_density"]
_PARTS: dict[_Result, tuple[str, ...]] = {
    "distribution": ("fn",),
    "value": ("value",),
    "log_density": ("fn", "value", "scale"),
}


class _SharedModel:
    """The model that the terms of one kernel share, with a trace for each shape of its data."""

    def __init__(self, replay: Replay, data: Mapping[str, ArrayLike]) -> None:
        self.replay, self._traces = replay, Cache[TracedModel](_MAX_TRACE_COUNT)
        self._roles: dict[str, bool | None] | None = None
        self.get_trace(data)

    def get_trace(self, data: Mapping[str, ArrayLike]) -> TracedModel:
        """Return the trace for `data`. Raises `DataError` if they change the model's sites."""
        integers = tuple(value for value in data.values() if isinstance(value, int))
        return self._traces.get((get_signature(dict(data)), integers), partial(self._trace_model, data))

    def _trace_model(self, data: Mapping[str, ArrayLike]) -> TracedModel:
        traced = TracedModel(self.replay, data)
        roles = {name: metadata.observed for name, metadata in traced.metadata.items()}
        self._roles = self._roles or roles
        if changed := sorted({name for name, _ in roles.items() ^ self._roles.items()}):
            raise _create_structure_error(changed[:5])
        return traced


@dataclass(frozen=True, eq=False)
class _SiteFunction:
    """A term's function, which computes `result` for one site."""

    model: _SharedModel
    site: str
    result: _Result
    latents: tuple[str, ...]
    data: Mapping[str, str]  # The kernel's name for each numeric argument.
    static_data: Mapping[str, np.ndarray]  # The data that the model reads as concrete values. `Audit` compares them.
    # The arguments that a kernel's table shows. Each is a constant, a name, or the names that it is computed from.
    shown_arguments: Sequence[object]
    optional: frozenset[str] = frozenset()

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.latents, *self.data.values())

    def __call__(self, arguments: Mapping[str, ArrayLike], constants: Sequence[ArrayLike]) -> jax.Array | Distribution:
        for name, expected in self.static_data.items():
            if (shape := getattr(arguments[name], "shape", ())) != expected.shape:
                raise create_static_data_error(name, "", f"shape {shape}")
            if isinstance(arguments[name], int) and arguments[name] != expected:
                raise create_static_data_error(name, "", arguments[name])
        latents = {name: arguments[name] for name in self.latents}
        data = {argument: arguments[name] for argument, name in self.data.items()}
        traced = self.model.get_trace(data)
        if not traced.find_latents(self.site, *_PARTS[self.result]) <= latents.keys():
            raise _create_structure_error([self.site])
        parts = [traced.evaluate_part(self.site, part, latents, data) for part in _PARTS[self.result]]
        return compute_site_log_density(*parts) if self.result == "log_density" else parts[0]


@in_float64
def from_numpyro(model: Callable[..., object], /, *args: object, **kwargs: object) -> Kernel:
    """Convert the NumPyro model `model(*args, **kwargs)` to a kernel with one term for each site.

    Latent sites become parameters, deterministic sites derived quantities, and factors raw likelihoods. Numeric
    arguments become data under their own names, so `given` rebinds them; a site that observes one takes its name.
    Plates and masks are preserved, and discrete latent sites are summed out.
    An argument whose values the model reads with NumPy or Python, as in
    `len(np.unique(group))`, is fixed: binding other values raises `DataError`.

    Args:
        model: A function that calls `numpyro.sample`.
        *args: The positional arguments of `model`.
        **kwargs: The keyword arguments of `model`.

    Returns:
        The kernel, with the numeric arguments bound as data.

    Raises:
        ModelError: `model` cannot be called with these arguments, has no sample site, or subsamples.
    """
    replay = Replay(model, args, kwargs)
    data = {name: convert_data(name, value)[0] for name, value in replay.data.items()}
    try:
        shared = _SharedModel(replay, data)
    except LogdensError:
        raise
    except Exception:
        shared = _find_static_arguments(partial(Replay, model, args, kwargs), data)
    traced = shared.get_trace(data)
    sites, order = traced.metadata, {name: index for index, name in enumerate(traced.metadata)}
    # An argument may share its name with a site that does not observe it.
    names = {name: f"{name}_data" if name in sites and sites[name].argument != name else name for name in data}
    bound = {names[name]: value for name, value in data.items()}
    static_data = {names[name]: np.asarray(data[name]) for name in sorted(shared.replay.static)}

    def name_inputs(argument: object) -> object:
        if isinstance(argument, TracedInput):
            return argument.name if argument.is_latent else names[argument.name]
        return list(map(name_inputs, argument)) if isinstance(argument, list) else argument

    def create_function(site: str, result: _Result) -> _SiteFunction:
        latents = tuple(sorted(traced.find_latents(site, *_PARTS[result]), key=order.__getitem__))
        shown: Sequence[object] = list(traced.describe_arguments(site)) if result == "distribution" else []
        shown = shown or sorted(traced.find_inputs(site, *_PARTS[result]))
        return _SiteFunction(shared, site, result, latents, names, static_data, list(map(name_inputs, shown)))

    terms: dict[str, Term] = {}
    for name, site in sites.items():
        observed = names[site.argument] if site.argument else name
        is_plain = site.is_unscaled_density and not site.is_broadcast
        if site.observed is None:
            term = Term(name, "derived", create_function(name, "value"))
        elif site.observed and is_plain and observed not in terms and (site.argument or site.constant is not None):
            term = Term(observed, "likelihood", create_function(name, "distribution"))
            bound.setdefault(observed, site.constant)
        elif site.observed:
            is_normalized = site.normalized and not traced.find_latents(name, "value")
            term = Term(name, "likelihood", create_function(name, "log_density"), raw=True, normalized=is_normalized)
        elif is_plain and all(order[parent] < order[name] for parent in traced.find_latents(name, "fn")):
            term = Term(name, "prior", create_function(name, "distribution"))
        elif site.domain is not None:
            # Inside `scan`, a site's distribution depends on its own earlier values.
            term = Term(name, "prior", create_function(name, "log_density"), True, {name: site.domain}, site.normalized)
        else:
            raise ModelError(f"The site {name!r} is scaled or scanned, and its support varies. Write it with ld.prior.")
        terms[term.name] = term
    if not terms:
        raise ModelError("The NumPyro model has no sample site.")
    return from_terms(list(terms.values())).given(bound)


def _find_static_arguments(
    create_replay: Callable[[Collection[str], bool, type], Replay], data: Mapping[str, ArrayLike]
) -> _SharedModel:
    """The model with a minimal set of concrete arguments, if it cannot be traced through all of them."""
    static = {name for name, value in data.items() if not isinstance(value, int) and not has_tracer(value)}
    errors = []
    # Eager evaluation compiles each operation, so it comes last. A `scan` may declare its states as int32.
    for options in itertools.product((False, True), (int, np.int32)):
        try:
            shared = _SharedModel(create_replay(static, *options), data)
            break
        except LogdensError:
            raise
        except Exception as error:
            errors.append(error)
    else:
        cause = errors[-2]  # That of the most permissive attempt with the default dtype.
        message = str(cause).strip().partition("\n")[0]
        raise ModelError(f"The NumPyro model raised {type(cause).__name__}: {message}") from cause
    for name in sorted(static):
        # A model that gets a tracer in place of a concrete value can fail with any exception.
        with contextlib.suppress(Exception):
            shared = _SharedModel(create_replay(shared.replay.static - {name}, *options), data)
    return shared


def _create_structure_error(sites: Sequence[str]) -> DataError:
    return DataError(
        f"The new data add, remove or reconnect the sites {format_names(sites)} of the NumPyro model, and a kernel's "
        "terms are fixed. Call ld.from_numpyro with the new data."
    )
