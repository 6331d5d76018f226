"""Windowed warm-up for any transition, as pure functions from one `WarmupState` to the next.

After each window, the pooled draws of all chains determine the next `WarmupPhase`. A posterior that the first metric
window shows to be nearly normal needs no further window.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from logdens.results.diagnostics import MANY_CHAINS
from logdens.sampling.adaptation.metric import estimate_axis_scales
from logdens.sampling.adaptation.warmup_diagnostics import (
    estimate_autocorrelation_time,
    is_drifting,
    is_quadratic,
    is_standard_normal,
)
from logdens.sampling.adaptation.warmup_state import (
    MAX_TRACED_CHAINS,
    WarmupConfig,
    WarmupPhase,
    WarmupState,
    WarmupWindow,
)
from logdens.sampling.adaptation.whitening import Whitening
from logdens.sampling.transitions.protocol import ChainSnapshot, ChainState, TransitionInfo

# The iteration budget of an adaptive warm-up.
_MAX_ITERATIONS = 1200
# The gain of `adapt_step_size` for a step size that is a guess, and for a measured one in a metric window.
_GUESS_GAIN, _METRIC_GAIN = 2.0, 0.5
# The gain has halved after this many iterations of a window.
_GAIN_HALF_LIFE = 4.0
# The lengths of a scale window, the first metric window after it, a full metric window and a step size window.
_SCALE_LENGTH, _FIRST_METRIC_LENGTH, _FULL_METRIC_LENGTH, _STEP_SIZE_LENGTH = 10, 20, 40, 60
# A window stops doubling when its positions hold this many values, since a refit makes several copies of them.
_MAX_WINDOW_VALUES = 2**24
# Scale windows, and the repetition of metric windows whose trajectories are truncated, end by these iterations.
_MAX_SCALE_ITERATION, _MAX_TRUNCATED_ITERATION = 200, 300
# Scale windows continue while the scale of an axis changes by more than this factor.
_MAX_SCALE_CHANGE = 10.0
# Truncation slows mixing once more than this fraction of the trajectories reach the limit.
_MAX_TRUNCATED_FRACTION = 0.15
# The whitening has converged when a refit lowers the Fisher divergence by less than this factor.
_MIN_IMPROVEMENT = 1.25
# A window must span this many autocorrelation times to be independent of its initial state.
_MIN_AUTOCORRELATION_TIMES = 5.0
# The step size is measured again if it is to change by more than this factor.
_MAX_STEP_SIZE_CHANGE = 1.5
# Sampling exceeds the last measured step size by at most this factor, since an integrator turns unstable abruptly.
_MAX_EXTRAPOLATION = 1.12
# A divergence reduces the step size by this factor. The count is limited: at a discontinuity no step is small enough.
_REDUCTION_FACTOR, _MAX_REDUCTION_COUNT = 0.7, 3
# A leapfrog is unstable from a step size of 2 at unit curvature. Half of that allows for a curvature that varies.
_STABLE_STEP_SIZE = 1.0
# Warm-up's own draws reveal a smaller stiffness.
_MIN_STIFFNESS = 4.0


def init_warmup(
    config: WarmupConfig,
    chains: ChainState[np.ndarray],
    whitening: Whitening,
    is_gaussian: bool,
    gradient_calls: int,
    stiffness: float = 1.0,
) -> WarmupState:
    """Return the state before the first window.

    Args:
        config: The fixed settings.
        chains: The result of `Transition.init`, in the coordinates of `whitening`.
        whitening: The initial whitening.
        is_gaussian: Whether `chains` and `whitening` come from a Laplace approximation that fits.
        gradient_calls: The number of gradient evaluations that initialization took.
        stiffness: The factor by which the curvature is known to grow in tails that warm-up rarely visits.
    """
    rule, zeros = config.rule, np.zeros(config.chain_count)
    target_accept = config.target_accept or rule.get_initial_target_accept(is_gaussian)
    info = TransitionInfo(zeros, zeros, zeros, zeros.astype(int), zeros.astype(bool))
    state = WarmupState(ChainSnapshot(chains, info), whitening, target_accept, gradient_calls)
    if stiffness > _MIN_STIFFNESS:
        state = state._replace(stable_step_size=_STABLE_STEP_SIZE / math.sqrt(stiffness))
    if not is_gaussian:
        return _plan_window(config, state, WarmupPhase.SCALE, _SCALE_LENGTH, _guess_step_size(config, state), True)
    step_size = rule.get_gaussian_step_size(config.dim, target_accept)
    state = _plan_window(config, state, WarmupPhase.METRIC, _scale_length(config, _FULL_METRIC_LENGTH), step_size)
    return state._replace(adaptation_gain=0.0, curvature=rule.get_curvature_weight(0.0, config.dim))


@np.errstate(all="ignore")
def update_warmup(config: WarmupConfig, state: WarmupState, window: WarmupWindow) -> WarmupState:
    """Return the state before the next window, given the `window` that ended at `state.chains`."""
    state = state._replace(
        iteration=state.iteration + state.window_length,
        gradient_calls=state.gradient_calls + int(window.info.num_steps.sum()),
    )
    may_rescale = state.phase is WarmupPhase.METRIC and state.iteration < _MAX_SCALE_ITERATION
    if state.phase is WarmupPhase.SCALE or (may_rescale and _is_stalled(config, window.info)):
        return _update_scales(config, state, window)
    # The first iterations still depend on the previous window's step size and whitening.
    burn_in = min(state.window_length // 5, _SCALE_LENGTH)
    info = TransitionInfo(*(field[:, burn_in:] for field in window.info))
    if state.phase is WarmupPhase.METRIC:
        return _update_metric(
            config, state, WarmupWindow(window.trace[:, burn_in:], window.potential[:, burn_in:], info)
        )
    return _update_step_size(config, state, info)


def adapt_step_size(
    previous: TransitionInfo[jax.Array], target_accept: jax.Array, gain: jax.Array, window_iteration: jax.Array
) -> jax.Array:
    """Return one chain's next step size within a window: a Robbins-Monro update that runs in the compiled loop."""
    gain = gain / (1 + window_iteration / _GAIN_HALF_LIFE)
    return previous.step_size * jnp.exp(gain * (previous.accept_prob - target_accept))


def _update_scales(config: WarmupConfig, state: WarmupState, window: WarmupWindow) -> WarmupState:
    dim = config.dim
    centered = (window.trace - window.trace.mean(axis=1, keepdims=True)).swapaxes(0, 1)
    # The scales are estimated per chain, since one distant chain would dominate a pooled variance.
    factor = np.exp(np.log(estimate_axis_scales(centered[..., :dim], centered[..., dim:], max_ratio=1e3)).mean(axis=0))
    step_size = np.minimum(_guess_step_size(config, state), window.info.step_size[:, -1] / factor.min())
    state = _set_whitening(state, state.whitening.rescale_axes(factor))._replace(curvature=0.0)
    is_transient = np.abs(np.log(factor)).max() > math.log(_MAX_SCALE_CHANGE) or is_drifting(window.potential, dim)
    if (is_transient or _is_stalled(config, window.info)) and state.iteration < _MAX_SCALE_ITERATION:
        return _plan_window(config, state, WarmupPhase.SCALE, _SCALE_LENGTH, step_size, is_guess=True)
    length = _scale_length(config, _FIRST_METRIC_LENGTH)
    return _plan_window(config, state, WarmupPhase.METRIC, length, step_size, is_guess=True)


def _update_metric(config: WarmupConfig, state: WarmupState, window: WarmupWindow) -> WarmupState:
    dim, length, info = config.dim, state.window_length, window.info
    pooled = window.trace.swapaxes(0, 1).reshape(-1, 2 * dim)
    centered = pooled - pooled.mean(axis=0)
    position, gradient = centered[:, :dim], centered[:, dim:]
    is_full_length = length >= _scale_length(config, _FULL_METRIC_LENGTH)
    is_saturated = _is_saturated(config, info)
    is_transient = config.rule.is_diffusive and is_drifting(window.potential, dim)
    if is_full_length and not (is_transient or info.diverging.any()) and is_standard_normal(position, gradient):
        state = _set_limits(config, state._replace(is_truncated=state.is_truncated and not is_saturated), 0.0, 1.0)
        return _plan_window(config, state, WarmupPhase.DONE, 0, _choose_step_size(config, state, info))

    update = config.estimator.refit_whitening(state.whitening, pooled[:, :dim], pooled[:, dim:])
    state = state._replace(gradient_calls=state.gradient_calls + config.estimator.gradient_calls)
    has_converged = update.improvement < _MIN_IMPROVEMENT
    if has_converged and is_full_length and _needs_reduction(state, info):
        state = _reduce_stable_step_size(state, info)
    non_gaussianity = 0.0 if is_quadratic(window.trace, window.potential) else update.non_gaussianity
    state = _set_limits(config, _set_whitening(state, update.whitening), non_gaussianity, update.curvature)
    step_size = _choose_step_size(config, state, info) if has_converged else _guess_step_size(config, state)

    if state.is_truncated and is_saturated and not has_converged and state.iteration < _MAX_TRUNCATED_ITERATION:
        return _plan_window(config, state, WarmupPhase.METRIC, length, step_size, is_guess=True)
    state = state._replace(is_truncated=state.is_truncated and not is_saturated)
    has_mixed = is_full_length and (
        length >= _MIN_AUTOCORRELATION_TIMES * estimate_autocorrelation_time(position, len(window.trace))
    )
    if has_mixed and has_converged and not is_drifting(window.potential, dim):
        return _plan_window(config, state, WarmupPhase.STEP_SIZE, _get_step_size_length(config), step_size)
    length = length if has_mixed else 2 * length
    return _plan_window(config, state, WarmupPhase.METRIC, length, step_size, is_guess=not has_converged)


def _update_step_size(config: WarmupConfig, state: WarmupState, info: TransitionInfo[np.ndarray]) -> WarmupState:
    state = state._replace(is_truncated=state.is_truncated and not _is_saturated(config, info))
    if needs_reduction := _needs_reduction(state, info):
        state = _reduce_stable_step_size(state, info)._replace(reduction_count=state.reduction_count + 1)
    measured, step_size = _average_step_size(info), _choose_step_size(config, state, info)
    must_repeat = needs_reduction or abs(math.log(step_size / measured)) > math.log(_MAX_STEP_SIZE_CHANGE)
    if not must_repeat or state.iteration == _get_budget(config):
        step_size = min(step_size, max(measured, config.rule.round_down(_MAX_EXTRAPOLATION * measured, config.dim)))
    phase = WarmupPhase.STEP_SIZE if must_repeat else WarmupPhase.DONE
    return _plan_window(config, state, phase, _get_step_size_length(config), step_size, _is_stalled(config, info))


def _plan_window(
    config: WarmupConfig,
    state: WarmupState,
    phase: WarmupPhase,
    length: int,
    step_size: float | np.ndarray,
    is_guess: bool = False,
) -> WarmupState:
    """Return `state` with the next window set. A `step_size` that `is_guess` adapts with a high gain."""
    phase, length = _fit_window_to_budget(config, state.iteration, phase, length)
    gain = _METRIC_GAIN if phase is WarmupPhase.METRIC else 0.0
    # Vectorized chains all wait for the longest trajectory, so many chains stay truncated unless that slows mixing.
    has_many_chains = config.chain_count >= MANY_CHAINS and state.iteration > 0
    # With `accept_prob` at its target, `adapt_step_size` leaves the window's first step size unchanged.
    info = state.chains.info._replace(
        step_size=np.full(config.chain_count, step_size), accept_prob=np.full(config.chain_count, state.target_accept)
    )
    return state._replace(
        chains=ChainSnapshot(state.chains.state, info),
        phase=phase,
        window_length=length,
        adaptation_gain=_GUESS_GAIN if is_guess and phase is not WarmupPhase.DONE else gain,
        is_truncated=state.is_truncated and (has_many_chains or phase in (WarmupPhase.SCALE, WarmupPhase.METRIC)),
    )


def _fit_window_to_budget(
    config: WarmupConfig, iteration: int, phase: WarmupPhase, length: int
) -> tuple[WarmupPhase, int]:
    """Adjust a window so that warm-up never exceeds its budget, and uses all of an explicit `iteration_count`."""
    budget, final_length = _get_budget(config), _get_step_size_length(config)
    remaining, is_exact = budget - iteration, config.iteration_count is not None
    if is_exact and phase in (WarmupPhase.STEP_SIZE, WarmupPhase.DONE) and remaining > 5 * final_length:
        phase, length = WarmupPhase.METRIC, remaining - 3 * final_length
    elif phase in (WarmupPhase.SCALE, WarmupPhase.METRIC):
        # Three step size windows are reserved, or one if three would be most of the budget.
        length = min(length, remaining - (3 if budget > 5 * final_length else 1) * final_length)
        phase = phase if length >= _SCALE_LENGTH else WarmupPhase.STEP_SIZE
    if phase is WarmupPhase.STEP_SIZE or (phase is WarmupPhase.DONE and is_exact):
        phase = WarmupPhase.STEP_SIZE if remaining else WarmupPhase.DONE
        return phase, remaining if remaining < 2 * final_length else final_length
    memory_limit = _MAX_WINDOW_VALUES // (config.dim * min(config.chain_count, MAX_TRACED_CHAINS))
    return phase, min(length, max(_scale_length(config, _FULL_METRIC_LENGTH), min(memory_limit, _MAX_ITERATIONS)))


def _get_budget(config: WarmupConfig) -> int:
    return _MAX_ITERATIONS if config.iteration_count is None else config.iteration_count


def _scale_length(config: WarmupConfig, length: int) -> int:
    """Double a window's `length` for fewer than three chains, which pool fewer draws."""
    return 2 * length if config.chain_count < 3 else length


def _get_step_size_length(config: WarmupConfig) -> int:
    return min(_get_budget(config) // 3 + 1, _scale_length(config, _STEP_SIZE_LENGTH))


def _set_whitening(state: WarmupState, whitening: Whitening) -> WarmupState:
    """Return `state` with the same points expressed in the coordinates of `whitening`."""
    chains = state.chains.state
    position, gradient = whitening.whiten_points(*state.whitening.unwhiten_points(chains.position, chains.gradient))
    # An improper posterior can stretch a whitening until it overflows.
    if not (np.isfinite(position).all() and np.isfinite(gradient).all()):
        return state
    chains = chains._replace(position=position, gradient=gradient)
    return state._replace(chains=ChainSnapshot(chains, state.chains.info), whitening=whitening)


def _set_limits(config: WarmupConfig, state: WarmupState, non_gaussianity: float, curvature: float) -> WarmupState:
    target_accept, max_step_size = config.rule.get_limits(non_gaussianity, config.dim)
    return state._replace(
        curvature=curvature * config.rule.get_curvature_weight(non_gaussianity, config.dim),
        max_step_size=max_step_size,
        target_accept=config.target_accept or target_accept,
    )


def _needs_reduction(state: WarmupState, info: TransitionInfo[np.ndarray]) -> bool:
    return bool(state.reduction_count < _MAX_REDUCTION_COUNT and info.diverging.any())


def _reduce_stable_step_size(state: WarmupState, info: TransitionInfo[np.ndarray]) -> WarmupState:
    return state._replace(stable_step_size=min(state.stable_step_size, _REDUCTION_FACTOR * _average_step_size(info)))


def _guess_step_size(config: WarmupConfig, state: WarmupState) -> float:
    """Return a conservative step size for a whitening under which none has been measured."""
    return config.rule.predict_step_size(config.dim, state.target_accept) / 2


def _choose_step_size(config: WarmupConfig, state: WarmupState, info: TransitionInfo[np.ndarray]) -> float:
    """Return the step size that should reach the target acceptance rate, within the limits in `state`."""
    rule = config.rule
    step_size = rule.correct_step_size(_average_step_size(info), info.accept_prob.mean(), state.target_accept)
    step_size = min(step_size, state.max_step_size)
    if config.target_accept is None:
        step_size = rule.round_with_tolerance(step_size, config.dim, state.target_accept)
    return rule.round_down(min(step_size, state.stable_step_size), config.dim)


def _average_step_size(info: TransitionInfo[np.ndarray]) -> float:
    return math.exp(np.log(info.step_size).mean())


def _is_stalled(config: WarmupConfig, info: TransitionInfo[np.ndarray]) -> bool:
    return bool(info.accept_prob.mean() < config.rule.min_accept)


def _is_saturated(config: WarmupConfig, info: TransitionInfo[np.ndarray]) -> bool:
    truncated_count = np.count_nonzero(info.num_steps >= config.rule.truncated_num_steps)
    return bool(truncated_count / info.num_steps.size > _MAX_TRUNCATED_FRACTION)
