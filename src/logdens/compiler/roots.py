"""Powers with exponent 0.5 or -0.5 as square roots, as in `precision**-0.5`.

On a CPU, XLA calls the C library's `pow` for each element, and again for its derivative.
"""

from jax import lax
from jax.extend.core import JaxprEqn, Literal

from logdens.tracing.jaxprs import extract_jaxpr
from logdens.tracing.primitives import get_shape
from logdens.tracing.staging import Code

_ROOT_PRIMITIVES = {0.5: lax.sqrt_p, -0.5: lax.rsqrt_p}


def replace_half_powers(code: Code) -> Code:
    """Return `code` with each `pow` of literal exponent 0.5 or -0.5 replaced by `sqrt` or `rsqrt`."""
    jaxpr = code.jaxpr
    equations = list(map(_replace_half_power, jaxpr.eqns))
    if all(new is old for new, old in zip(equations, jaxpr.eqns, strict=True)):
        return code
    return Code(extract_jaxpr(equations, jaxpr.invars, jaxpr.outvars), code.result)


def _replace_half_power(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive.name != "pow" or eqn.invars[0].aval != eqn.outvars[0].aval:
        return eqn
    base, exponent = eqn.invars
    if not isinstance(exponent, Literal) or get_shape(exponent) or exponent.val not in tuple(_ROOT_PRIMITIVES):
        return eqn
    return eqn.replace(primitive=_ROOT_PRIMITIVES[float(exponent.val)], invars=[base], params={"accuracy": None})
