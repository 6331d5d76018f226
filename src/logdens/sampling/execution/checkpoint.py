"""Periodic saving of a run, so that an interrupted one resumes to the same draws."""

import dataclasses
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
import numpyro
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from logdens.core.archive import PathLike, create_corruption_error, remove_partial_files
from logdens.core.cache import program
from logdens.core.errors import DataError
from logdens.core.version import __version__
from logdens.model.density import Density
from logdens.model.kernel import Kernel
from logdens.model.target import Target
from logdens.optimization.mode_finder import compute_values_and_gradients
from logdens.reparameterization.detection import list_segments
from logdens.reparameterization.transport import Transport
from logdens.sampling.adaptation.metric import MetricEstimator
from logdens.sampling.execution.checkpoint_format import (
    ARCHIVE_KIND,
    FIXED_OPTION_KEYS,
    CheckpointContents,
    RunIdentity,
    read_checkpoint,
    write_checkpoint,
)
from logdens.sampling.execution.packing import get_row_packer, pack_statistics, unpack_statistics
from logdens.sampling.execution.placement import Placement
from logdens.sampling.execution.run import SamplerRun
from logdens.sampling.initialization import InitialValues
from logdens.sampling.options import OptionError, SamplerOptions
from logdens.sampling.transitions.protocol import Transition
from logdens.tracing.fingerprint import compute_array_key
from logdens.tracing.staging import Staged

# Saves are at least this far apart, and take at most this fraction of the run time.
_MIN_INTERVAL_SECONDS, _MAX_TIME_FRACTION = 1.0, 0.05
# Another machine or library version may round the same log-density differently, but by less than this.
_LOG_DENSITY_TOLERANCE = 1e-9
# The tolerance for a recomputed draw, relative to the quantity's magnitude. It allows for a float32 quantity.
_DRAW_TOLERANCE = 1e-5
# The log-density is stored at the positions of this many chains.
_PROBE_COUNT = 8


class Checkpoint:
    """The checkpoint file at `path` of a run of `density` from `init`.

    Raises `OptionError` if `path` is not a path, and `DataError` if it holds a file that is not a checkpoint.
    """

    def __init__(self, path: PathLike, density: Density, init: InitialValues | None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise OptionError(f"checkpoint must be the path of a file; got {path!r}.")
        self._path, self._density, self._next_save_time = Path(path).expanduser(), density, 0.0
        self._identity = _compute_identity(density.target, init)
        self._transport: Transport | None = None
        self._saved = read_checkpoint(path) if self._path.exists() else None
        if not jax.process_index():
            remove_partial_files(path)

    def select_kernel(self, select: Callable[[bool], Kernel], options: SamplerOptions) -> Kernel:
        """Return the kernel that the chains run on, from `select(reparameterize)`. A saved run keeps its option."""
        kernel = select(bool(self._saved.options["reparameterize"]) if self._saved else options.reparameterize)
        self._density = kernel.unconstrained()
        return kernel

    def select_transport(self, learn_transport: Callable[[], Transport | None]) -> Transport | None:
        """Return the saved run's transport map, or for a new run the result of `learn_transport`, which is then saved.

        Raises `DataError` if the saved map was made for other parameters.
        """
        transport = self._transport = self._saved.transport if self._saved else learn_transport()
        if transport and transport.partition.segments != tuple(list_segments(self._density.model).values()):
            raise self._create_mismatch_error("another model, or data of another shape")
        return transport

    @property
    def seed(self) -> int | None:
        """The `seed` option of the saved run, or None without one."""
        return None if self._saved is None else self._saved.options["seed"]

    def resume_run(
        self, target: Target, transition: Transition, options: SamplerOptions, estimator: MetricEstimator
    ) -> SamplerRun | None:
        """Return the saved run, or None if there is no file yet.

        Raises `DataError` if the model, the data, `init` or an option but `draws` and `min_ess` differs.
        """
        if self._saved is None:
            return None
        saved, self._saved = self._saved, None
        try:
            if difference := self._find_difference(saved, options):
                raise self._create_mismatch_error(difference)
            chains = saved.warmup.chains
            # A user's sampler has an auxiliary state from its first step on.
            if chains.state.auxiliary:
                transition = options.get_external_transition(target.dim) or transition
            if options.min_ess is not None:
                options = dataclasses.replace(options, draws=max(options.draws, saved.options["draws"]))
            structure = get_row_packer(transition, target.dim).auxiliary_structure
            auxiliary = jax.tree.unflatten(structure, chains.state.auxiliary)
            warmup = saved.warmup._replace(chains=chains._replace(state=chains.state._replace(auxiliary=auxiliary)))
            run = SamplerRun(target, transition, options, estimator, warmup, saved.seed)
            run.restore_records(saved.completed_count, pack_statistics(saved.potential, saved.info), saved.draws)
            run.trace[:, : run.completed_count] = saved.trace[:, : run.completed_count]
        except DataError:
            raise
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise create_corruption_error(self._path, ARCHIVE_KIND, repr(error)) from error
        self._next_save_time = time.monotonic() + _MIN_INTERVAL_SECONDS
        return run

    def save_if_due(self, run: SamplerRun) -> None:
        """Save `run` if it has ended or the interval has elapsed. In a cluster only process 0 writes."""
        start_time = time.monotonic()
        if jax.process_index() or (start_time < self._next_save_time and run.completed_count < run.length):
            return
        self.save_run(run)
        end_time = time.monotonic()
        self._next_save_time = end_time + max(_MIN_INTERVAL_SECONDS, (end_time - start_time) / _MAX_TIME_FRACTION)

    def save_run(self, run: SamplerRun) -> None:
        """Write `run`, which must be between two slices."""
        warmup, count = run.get_current_state(), run.completed_count
        probe_position = warmup.whitening.unwhiten_position(warmup.chains.state.position[:_PROBE_COUNT])
        potential, info = unpack_statistics(run.statistics[:, :count])
        contents = CheckpointContents(
            identity=self._identity,
            options=self._encode_options(run.options),
            seed=run.seed,
            warmup=warmup,
            completed_count=count,
            potential=potential,
            info=info,
            trace=run.trace[:, :count],
            draws={name: array[:, : count // run.options.thin] for name, array in run.draws.items()},
            probe_position=probe_position,
            probe_log_density=compute_values_and_gradients(self._get_target(), probe_position)[0],
            transport=self._transport,
        )
        write_checkpoint(self._path, contents)

    def _encode_options(self, options: SamplerOptions) -> dict[str, object]:
        """Return the options by name, with a digest in place of a user's sampler."""
        if (transition := options.get_external_transition(self._get_target().dim)) is None:
            return vars(options)
        functions = transition.staged_init, transition.staged_step
        jaxprs = [list(_describe_jaxpr(function.code.jaxpr)) for function in functions]
        constants = list(map(compute_array_key, jax.tree.leaves(functions)))
        return vars(options) | {"sampler": _compute_digest([jaxprs, constants])}

    def _get_target(self) -> Target:
        return Placement(vectorized=False).get_target(self._density, "float64", self._transport)

    def _create_mismatch_error(self, difference: str) -> DataError:
        return DataError(
            f"{str(self._path)!r} is the checkpoint of a run with {difference}. Pass another path, or delete the file "
            "to start again."
        )

    def _find_difference(self, saved: CheckpointContents, options: SamplerOptions) -> str | None:
        """Describe the first difference between the saved run and this one, or return None."""
        # Other library versions trace the same model to another jaxpr, so then only values can identify it.
        are_digests_comparable = saved.identity.versions == self._identity.versions
        if are_digests_comparable and saved.identity.model != self._identity.model:
            return "another model, or data of another shape"
        if are_digests_comparable and saved.identity.data != self._identity.data:
            return "other data or constants"
        if saved.identity.init != self._identity.init:
            return "another init"
        # The log-density is always compared, because no digest covers the body of a callback.
        if not (self._has_same_log_density(saved) and (are_digests_comparable or self._has_same_last_draws(saved))):
            return "another model, or other data"
        current = self._encode_options(options)
        for key in FIXED_OPTION_KEYS:
            if saved.options[key] != current[key] and (key, saved.options[key]) != ("reparameterize", None):
                return "another sampler" if key == "sampler" else f"{key}={saved.options[key]!r}, not {current[key]!r}"
        return None

    def _has_same_log_density(self, saved: CheckpointContents) -> bool:
        target = self._get_target()
        saved_shapes = {name: array.shape[2:] for name, array in saved.draws.items()}
        shapes = {name: aval.shape for name, aval in target.constrain.shapes.items()}
        if saved.probe_position.shape[1] != target.dim or saved_shapes not in ({}, shapes):
            return False
        values = compute_values_and_gradients(target, saved.probe_position)[0]
        return np.allclose(values, saved.probe_log_density, rtol=_LOG_DENSITY_TOLERANCE, atol=_LOG_DENSITY_TOLERANCE)

    def _has_same_last_draws(self, saved: CheckpointContents) -> bool:
        """Compare the parameters and derived quantities at the probes, which are the positions of the last draws."""
        if not (saved.draws and saved.completed_count) or saved.completed_count % saved.options["thin"]:
            return True
        for name, actual in _constrain_batch(self._get_target().constrain, saved.probe_position).items():
            expected = saved.draws[name][: len(actual), -1].astype(float)
            tolerance = _DRAW_TOLERANCE * np.abs(expected).max(where=np.isfinite(expected), initial=0.0)
            if not np.allclose(np.asarray(actual, float), expected, rtol=0, atol=tolerance, equal_nan=True):
                return False
        return True


@program
def _constrain_batch(constrain: Staged, positions: jax.Array) -> dict[str, jax.Array]:
    return jax.vmap(constrain)(positions)


def _compute_identity(target: Target, init: InitialValues | None) -> RunIdentity:
    functions = target.log_density, target.constrain
    jaxprs = [list(_describe_jaxpr(function.code.jaxpr)) for function in functions]
    parameters = [(block.name, block.shape) for block in target.layout]
    # The digest of `init` is compared across versions, so this description is part of the file format.
    init_arrays = (np.asarray(leaf, float, order="C") for leaf in jax.tree.leaves(init) if not callable(leaf))
    init_keys = [(x.dtype.str, x.shape, hashlib.blake2b(x.data, digest_size=16).digest()) for x in init_arrays]
    return RunIdentity(
        model=_compute_digest([parameters, list(target.constrain.shapes), jaxprs]),
        data=_compute_digest(list(map(compute_array_key, jax.tree.leaves(functions)))),
        init=_compute_digest(init_keys),
        versions=[__version__, jax.__version__, numpyro.__version__],
    )


def _describe_jaxpr(jaxpr: Jaxpr) -> Iterator[tuple[object, ...]]:
    """Yield a description of each equation that, unlike a fingerprint, is the same in every process."""
    indices = {variable: index for index, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    for equation in jaxpr.eqns:
        operands = [
            compute_array_key(atom.val) if isinstance(atom, Literal) else indices[atom] for atom in equation.invars
        ]
        # A repr with a memory address differs between processes.
        parameters = [text for value in equation.params.values() if "0x" not in (text := repr(value))]
        subjaxprs = [list(_describe_jaxpr(inner)) for inner in jaxprs_in_params(equation.params)]
        yield equation.primitive.name, operands, parameters, subjaxprs
        indices.update({variable: len(indices) + index for index, variable in enumerate(equation.outvars)})


def _compute_digest(description: object) -> str:
    return hashlib.blake2b(repr(description).encode(), digest_size=16).hexdigest()
