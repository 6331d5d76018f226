"""The step size that maximizes the effective sample size per gradient of NUTS.

Under a good metric NUTS takes the same number of steps over a wide band of step sizes, and is most efficient near the
band's upper end. Between two bands its trajectories end just before a U-turn or just after a full period, and cost up
to three times as much. So the step size that the acceptance rate allows is rounded down into a band.
"""

import math

import numpy as np

from logdens.sampling.transitions.step_size import StepSizeRule

# Until the metric is roughly right, trees deeper than this cost more than they contribute to warm-up.
TRUNCATED_TREE_DEPTH = 5
# On a standard normal a trajectory has 3 steps in the first band and 7 in the second. Each further band is half the
# previous one. One dimension has no such resonance, and the only limit is the leapfrog's stability at 2.
_FIRST_BAND, _SECOND_BAND, _MAX_SCALAR_STEP_SIZE = (1.0, 1.2), (0.46, 0.66), 1.5
# A step size within this factor of a band is rounded up. The smaller factor applies at the lowest acceptance rates.
_ROUND_UP_FACTOR, _LOW_ACCEPT_ROUND_UP_FACTOR = 1.12, 1.05
# Target acceptance rates for a normal posterior, a typical one, and one far from normal. In high dimensions most
# rejections come from the well-behaved coordinates, and a high rate would not prevent divergences.
_GAUSSIAN_ACCEPT, _DEFAULT_ACCEPT, _NON_GAUSSIAN_ACCEPT = 0.65, 0.8, 0.86
_LOW_DIM, _LOW_DIM_GAUSSIAN_ACCEPT, _LOW_DIM_NON_GAUSSIAN_ACCEPT = 10, 0.7, 0.89
# In low dimensions the curvature is discounted by this fraction. The full force scale would raise the ESS of a mean
# at the cost of a variance's.
_LOW_DIM_CURVATURE_DISCOUNT = 0.55
# The less normal an axis, the likelier a region narrower than any that warm-up visits. The acceptance rate does not
# reveal it, so the step size is limited too. These interpolation knots keep divergences below NumPyro's.
_NON_GAUSSIANITY_KNOTS = (0.04, 0.06, 0.3, 0.5, 0.9)
_MAX_STEP_SIZE_KNOTS = (_MAX_SCALAR_STEP_SIZE, 0.85, 0.55, 0.4, 0.16)
# An initial estimate of the increase in step size that force scaling allows on a nearly normal posterior.
_FORCE_SCALING_GAIN = 1.5


class NutsStepSizeRule(StepSizeRule):
    """The bands and limits of NUTS. See `StepSizeRule` for the methods."""

    def get_initial_target_accept(self, is_gaussian: bool) -> float:
        return _GAUSSIAN_ACCEPT if is_gaussian else self.target_accept

    def get_gaussian_step_size(self, dim: int, target_accept: float) -> float:
        return self.round_down(_FORCE_SCALING_GAIN * self.predict_step_size(dim, target_accept), dim)

    def get_limits(self, non_gaussianity: float, dim: int) -> tuple[float, float]:
        rejection_scale = math.sqrt(max(1.0, dim / _LOW_DIM))
        lowest = max(_GAUSSIAN_ACCEPT, 1 - (1 - _LOW_DIM_GAUSSIAN_ACCEPT) * rejection_scale)
        highest = max(_NON_GAUSSIAN_ACCEPT, 1 - (1 - _LOW_DIM_NON_GAUSSIAN_ACCEPT) * rejection_scale)
        target_accept = np.interp(non_gaussianity, _NON_GAUSSIANITY_KNOTS[:3], (lowest, self.target_accept, highest))
        return float(target_accept), float(np.interp(non_gaussianity, _NON_GAUSSIANITY_KNOTS, _MAX_STEP_SIZE_KNOTS))

    def get_curvature_weight(self, non_gaussianity: float, dim: int) -> float:
        # Far from a normal the weight is 0, because force scaling would mask a step size that is too large.
        gaussian_weight = 1 - _LOW_DIM_CURVATURE_DISCOUNT * min(1.0, _LOW_DIM / dim)
        return float(np.interp(non_gaussianity, _NON_GAUSSIANITY_KNOTS[:2], (gaussian_weight, 0.0)))

    def round_down(self, step_size: float, dim: int) -> float:
        return _round_into_band(step_size, dim, 1.0)

    def round_with_tolerance(self, step_size: float, dim: int, target_accept: float) -> float:
        factor = _ROUND_UP_FACTOR if target_accept > _LOW_DIM_GAUSSIAN_ACCEPT else _LOW_ACCEPT_ROUND_UP_FACTOR
        return _round_into_band(step_size, dim, factor)


NUTS_STEP_SIZE_RULE = NutsStepSizeRule(
    target_accept=_DEFAULT_ACCEPT,
    error_scale=0.1,
    error_order=2.1,
    min_accept=0.3,
    truncated_num_steps=2**TRUNCATED_TREE_DEPTH - 1,
    is_diffusive=False,
)


def _round_into_band(step_size: float, dim: int, round_up_factor: float) -> float:
    """Return the largest step size in a band up to `step_size`, or a band's lower end within `round_up_factor`."""
    if dim == 1:
        return min(step_size, _MAX_SCALAR_STEP_SIZE)
    upper_bound = step_size * round_up_factor
    halving_count = max(0, math.ceil(math.log2(_SECOND_BAND[0] / upper_bound)))
    low, high = _FIRST_BAND if upper_bound >= _FIRST_BAND[0] else (end / 2**halving_count for end in _SECOND_BAND)
    return min(max(step_size, low), high)
