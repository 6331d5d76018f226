"""The immutable inputs and state of warm-up."""

import enum
import math
from typing import NamedTuple

import numpy as np

from logdens.sampling.adaptation.metric import MetricEstimator
from logdens.sampling.adaptation.whitening import Whitening
from logdens.sampling.transitions.protocol import ChainSnapshot, TransitionInfo
from logdens.sampling.transitions.step_size import StepSizeRule

# The whitening is estimated from at most this many chains, which bounds the transfer to the host.
MAX_TRACED_CHAINS = 128


class WarmupPhase(enum.Enum):
    """The purpose of a window of iterations."""

    # Short windows that rescale each axis while the chains approach the typical set.
    SCALE = enum.auto()
    # Windows that refit the whitening, and double in length until it has converged and the chains mix within one.
    METRIC = enum.auto()
    # Windows that measure the step size under a fixed whitening, and repeat with a smaller one after a divergence.
    STEP_SIZE = enum.auto()
    DONE = enum.auto()


class WarmupConfig(NamedTuple):
    """What stays fixed during the warm-up of one posterior.

    Attributes:
        dim: The number of unconstrained coordinates.
        chain_count: The number of chains.
        estimator: The estimator of the whitening.
        rule: The transition's step size rule.
        iteration_count: The exact length of warm-up, or None for an adaptive length.
        target_accept: The user's target acceptance rate, or None for an adaptive one.
    """

    dim: int
    chain_count: int
    estimator: MetricEstimator
    rule: StepSizeRule
    iteration_count: int | None = None
    target_accept: float | None = None


class WarmupState(NamedTuple):
    """The state of warm-up, with the plan for the current window.

    Attributes:
        chains: The chains, in the coordinates of `whitening`, with a leading axis of length `chain_count`.
        whitening: The current whitening.
        target_accept: The current target acceptance rate.
        gradient_calls: The number of gradient evaluations before the window, initialization included.
        max_step_size: The limit that the posterior's non-Gaussianity sets.
        stable_step_size: The limit that divergences have set.
        reduction_count: The number of `STEP_SIZE` windows that have lowered `stable_step_size`.
        adaptation_gain: The initial gain of `adapt_step_size` in the window; 0 keeps the step size constant.
        iteration: The number of iterations per chain before the window.
        phase: The purpose of the window.
        window_length: The number of iterations in the window.
        is_truncated: See `TransitionParameters`.
        curvature: See `TransitionParameters`.
    """

    chains: ChainSnapshot[np.ndarray]
    whitening: Whitening
    target_accept: float
    gradient_calls: int
    max_step_size: float = math.inf
    stable_step_size: float = math.inf
    reduction_count: int = 0
    adaptation_gain: float = 0.0
    iteration: int = 0
    phase: WarmupPhase = WarmupPhase.SCALE
    window_length: int = 0
    is_truncated: bool = True
    curvature: float = 0.0


class WarmupWindow(NamedTuple):
    """What the chains recorded in one window.

    Attributes:
        trace: The whitened position followed by the potential's gradient, for up to `MAX_TRACED_CHAINS` chains,
            shaped `(traced chains, length, 2 * dim)`.
        potential: Shape `(chains, length)`.
        info: Each field is shaped `(chains, length)`.
    """

    trace: np.ndarray
    potential: np.ndarray
    info: TransitionInfo[np.ndarray]
