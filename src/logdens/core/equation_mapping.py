"""Rewriting the equations of a jaxpr at every depth."""

from collections.abc import Callable

from jax.extend.core import Jaxpr, JaxprEqn


def map_equations(rewrite: Callable[[JaxprEqn], JaxprEqn], jaxpr: Jaxpr) -> Jaxpr:
    """Apply `rewrite` to each equation of `jaxpr` and of the jaxprs in its parameters, innermost first."""

    def map_parameter(value: object) -> object:
        if type(value) is tuple:
            return tuple(map(map_parameter, value))
        return map_equations(rewrite, value) if isinstance(value, Jaxpr) else value

    def map_equation(eqn: JaxprEqn) -> JaxprEqn:
        return rewrite(eqn.replace(params={name: map_parameter(value) for name, value in eqn.params.items()}))

    return jaxpr.replace(eqns=list(map(map_equation, jaxpr.eqns)))
