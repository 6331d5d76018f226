"""What warm-up needs to know about a transition in order to choose its step size."""

import math
from dataclasses import dataclass
from statistics import NormalDist

# One correction increases the step size by at most this factor, since an acceptance rate near 1 says little.
_MAX_GROWTH = 2.0
# The default maximum step size, as a multiple of the prediction for a standard normal. Chains that are still far from
# the typical set accept much larger steps than they will at stationarity.
_MAX_PREDICTION_RATIO = 1.5


@dataclass(frozen=True)
class StepSizeRule:
    """A model of a transition's acceptance rate, with hooks that a subclass may override.

    On a standard normal, the rate at step size `h` is modelled as `2 Phi(-error_scale sqrt(dim) h**error_order)`.
    In the methods, `non_gaussianity` is 0 for a normal posterior and approaches 1 far from one.

    Attributes:
        target_accept: The default target acceptance rate.
        error_scale: The coefficient of the model, 0.5 for a random walk.
        error_order: The exponent of the model, 1 for a random walk.
        min_accept: Chains with a lower acceptance rate are considered stalled.
        truncated_num_steps: The limit on gradient evaluations under `TransitionParameters.is_truncated`.
        is_diffusive: Whether a transition moves only about one step size. A chain can then be far from the typical
            set although the whitening is already exact, so warm-up tests for drift before it ends early.
    """

    target_accept: float
    error_scale: float
    error_order: float
    min_accept: float
    truncated_num_steps: float = math.inf
    is_diffusive: bool = True

    def predict_step_size(self, dim: int, target_accept: float) -> float:
        """Return the step size whose acceptance rate on a standard normal is `target_accept`."""
        return (_invert_accept_rate(target_accept) / (self.error_scale * math.sqrt(dim))) ** (1 / self.error_order)

    def correct_step_size(self, step_size: float, accept_rate: float, target_accept: float) -> float:
        """Return the step size that should reach `target_accept`, given the `accept_rate` measured at `step_size`."""
        ratio = _invert_accept_rate(target_accept) / _invert_accept_rate(accept_rate)
        return step_size * min(_MAX_GROWTH, ratio ** (1 / self.error_order))

    def get_initial_target_accept(self, is_gaussian: bool) -> float:
        """Return the first target acceptance rate. `is_gaussian` says that a Laplace approximation fits."""
        return self.target_accept

    def get_gaussian_step_size(self, dim: int, target_accept: float) -> float:
        """Return the first step size for a posterior that a Laplace approximation fits."""
        return self.predict_step_size(dim, target_accept)

    def get_limits(self, non_gaussianity: float, dim: int) -> tuple[float, float]:
        """Return the target acceptance rate and the maximum step size."""
        return self.target_accept, _MAX_PREDICTION_RATIO * self.predict_step_size(dim, self.target_accept)

    def get_curvature_weight(self, non_gaussianity: float, dim: int) -> float:
        """Return the factor on the estimated curvature in `TransitionParameters.curvature`."""
        return 0.0

    def round_down(self, step_size: float, dim: int) -> float:
        """Return the largest efficient step size that does not exceed `step_size`."""
        return step_size

    def round_with_tolerance(self, step_size: float, dim: int, target_accept: float) -> float:
        """Like `round_down`, but round up to an efficient step size that is within the estimate's error."""
        return step_size


def _invert_accept_rate(accept_rate: float) -> float:
    """Solve `accept_rate = 2 Phi(-x)` for `x`. The clipping keeps `x` positive and finite."""
    return -NormalDist().inv_cdf(min(max(accept_rate, 1e-3), 1 - 1e-6) / 2)
