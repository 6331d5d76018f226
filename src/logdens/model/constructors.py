"""The constructors of kernels."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from jax.typing import ArrayLike
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint

from logdens.core.aliases import PyTree
from logdens.core.errors import ModelError
from logdens.distributions.domains import Domain, as_domain
from logdens.model.declarations import build_functions, is_domain, split_declaration
from logdens.model.functions import FixedDistribution, UserFunction
from logdens.model.kernel import Kernel
from logdens.model.scope import Inputs
from logdens.model.structure import Structure
from logdens.model.terms import Term
from logdens.model.trees import Trees, TreeSpec, is_node

# A distribution, a function that returns one, or a pytree of those.
type DistributionLike = Distribution | Callable[..., Distribution] | PyTree


def prior(**distributions: DistributionLike) -> Kernel:
    """Declare parameters, each with a distribution or a function that returns one. Shape and domain come from it.

    A function's argument names refer to other parameters, derived quantities and data:

        ld.prior(tau=ld.HalfNormal(1), b=lambda tau, groups: ld.Normal(0, tau).expand([groups]))

    A value may be a pytree of distributions and such functions, as is `{"bias": d, "layers": [d, d]}` or an Equinox or
    Flax module that has them in place of its arrays, or a function that returns a pytree of distributions. Terms then
    receive the tree. Each such leaf is a parameter that is named by its path, as in `net.layers.0`, and the other
    leaves are constants.

    Returns:
        A kernel with a term for each keyword or leaf. A parameter has its distribution's batch shape, then event shape.

    Raises:
        ModelError: If a value is neither a distribution nor a function with named arguments.
    """
    return _create_distribution_terms("prior", distributions)


def likelihood(**distributions: DistributionLike) -> Kernel:
    """Score the data of each name under a distribution, which must broadcast to the data and never enlarge them.

    Each value is a distribution, a function that returns one, or a pytree of those, as in `prior`:

        ld.likelihood(y=lambda beta, sigma, X: ld.Normal(X @ beta, sigma))

    Returns:
        A kernel with one term for each keyword. Bind the data with `Kernel.given`.

    Raises:
        ModelError: If a value is neither a distribution nor a function with named arguments.
    """
    return _create_distribution_terms("likelihood", distributions)


def log_prior(
    function: Callable[..., ArrayLike],
    /,
    *,
    name: str | Domain | None = None,
    normalized: bool = False,
    **domains: Domain | Constraint | PyTree,
) -> Kernel:
    """A raw JAX function as a log-prior. The other keywords declare parameters, each with a domain or a pytree of them.

    `normalized=True` asserts that it integrates to one. `name` names the term, which otherwise takes the function's
    name, or for a lambda the parameters'.

        ld.log_prior(lambda sigma: -jnp.log(sigma), sigma=ld.positive())

    Raises:
        ModelError: If `function` is a distribution or has no named arguments, or a keyword is not a domain.
    """
    if name is not None and not isinstance(name, str):
        name, domains = None, {"name": name, **domains}
    leaves, trees = {}, {}
    for parameter, domain in domains.items():
        if is_node(domain) and not is_domain(domain):
            tree_leaves, trees[parameter] = split_declaration(parameter, domain, is_domain, "domain")
            leaves.update(tree_leaves)
        else:
            leaves[parameter] = domain
    for parameter, domain in leaves.items():
        try:
            leaves[parameter] = as_domain(domain)
        except ModelError as error:
            raise ModelError(f"In the declaration of {parameter!r}: {error}") from error
    return from_terms([_create_raw_term("prior", function, name, normalized, leaves, ", ".join(domains))], trees)


def log_likelihood(
    function: Callable[..., ArrayLike], /, *, name: str | None = None, normalized: bool = False
) -> Kernel:
    """A raw JAX function as a log-likelihood: it returns a scalar, or one value per observation.

    `normalized=True` asserts that it includes every constant, so that Z is the marginal likelihood. `name` names the
    term, which otherwise takes the function's name.

    Raises:
        ModelError: If `function` is a distribution or has no named arguments.
    """
    return from_terms([_create_raw_term("likelihood", function, name, normalized, {}, "")])


def derived(**functions: Callable[..., Any]) -> Kernel:
    """Define quantities that terms may take as arguments. Results report them, unless the name starts with `_`.

    Each function's argument names refer to parameters, other derived quantities and data:

        ld.derived(theta=lambda mu, tau, z: mu + tau * z)
    """
    return from_terms([Term(name, "derived", UserFunction(function, name)) for name, function in functions.items()])


def from_terms(terms: list[Term], trees: Trees | None = None) -> Kernel:
    """The kernel of `terms`, with no data. `trees` describes the pytrees whose leaves they declare."""
    constants = {term.name: term.function.constants for term in terms if isinstance(term.function, FixedDistribution)}
    return Kernel(Structure(terms, (), trees), Inputs({}, constants, {}, {}, ()))


def _create_distribution_terms(
    kind: Literal["prior", "likelihood"], distributions: Mapping[str, DistributionLike]
) -> Kernel:
    terms: list[Term] = []
    trees: dict[str, TreeSpec] = {}
    for name, definition in distributions.items():
        functions, spec = build_functions(kind, name, definition)
        terms += [Term(leaf_name, kind, function) for leaf_name, function in functions.items()]
        trees |= {name: spec} if spec else {}
    return from_terms(terms, trees)


def _create_raw_term(
    kind: Literal["prior", "likelihood"],
    function: Callable[..., ArrayLike],
    name: str | None,
    normalized: bool,
    domains: Mapping[str, Domain],
    declared_names: str,
) -> Term:
    if isinstance(function, Distribution):
        raise ModelError(
            f"ld.log_{kind} takes a function that returns a log-density. For a distribution, use ld.{kind}."
        )
    function_name = getattr(function, "__name__", "<lambda>")
    term_name = name or (function_name if function_name != "<lambda>" else declared_names or f"log_{kind}")
    default_name = None if name else term_name
    return Term(term_name, kind, UserFunction(function, term_name), True, domains, bool(normalized), default_name)
