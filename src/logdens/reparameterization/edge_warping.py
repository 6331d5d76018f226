"""A bijection of unconstrained coordinates for mass at the ends of a domain.

An angle whose mass lies on both sides of pi has a mode at each end of its logit. Rotating the circle joins them. A
probability with a concentration far below 1 has a log whose one tail is hundreds of times longer than the other, so no
step size suits both. An exponential map shortens that tail.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from logdens.reparameterization.arrays import Array, get_namespace


class EdgeWarp(NamedTuple):
    """An elementwise bijection of `n` reals, up to one point. All fields are `(n,)`.

    Where `rotation` is positive, it is added to the logistic function of the value, modulo 1. Where `unit` is not zero,
    the value `t` maps to `edge + unit * (t + exp(t))`. Other elements are unchanged.
    """

    rotation: Array
    edge: Array
    unit: Array

    def map_values(self, values: Array) -> tuple[Array, Array]:
        """The images of `values`, shaped `(..., n)`, and the log-Jacobian."""
        xp, is_rotated, is_stretched = get_namespace(values), self.rotation > 0, self.unit != 0
        # The branches that are not selected get a value at which their gradient is finite.
        logits, exponents = xp.where(is_rotated, values, 1.0), xp.where(is_stretched, values, 0.0)
        fractions, growth = 1 / (1 + xp.exp(-logits)), xp.exp(exponents)
        rotated = (fractions + self.rotation) % 1
        stretched = self.edge + self.unit * (exponents + growth)
        images = xp.where(is_rotated, xp.log(rotated / (1 - rotated)), xp.where(is_stretched, stretched, values))
        slopes = xp.where(is_stretched, xp.abs(self.unit) * (1 + growth), 1.0)
        slopes = xp.where(is_rotated, fractions * (1 - fractions) / (rotated * (1 - rotated)), slopes)
        return images, xp.log(slopes).sum()

    @np.errstate(all="ignore")
    def invert_values(self, images: np.ndarray) -> np.ndarray:
        """The values that `map_values` takes to `images`."""
        rotated = special.logit((special.expit(images) - self.rotation) % 1)
        sums = (images - self.edge) / self.unit
        growth = special.wrightomega(sums)
        stretched = np.where(sums > 0, np.log(growth), sums - growth)
        return np.where(self.rotation > 0, rotated, np.where(self.unit != 0, stretched, images))
