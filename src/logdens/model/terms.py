"""The named terms of a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from logdens.distributions.domains import Domain
from logdens.model.fixed_elements import ElementIndex
from logdens.model.functions import Function
from logdens.model.integrals import Marginalization


@dataclass(frozen=True, eq=False)
class Term:
    """One summand of a kernel, or one derived quantity.

    A distribution term's function returns a distribution, which scores the parameter or the data called `name`. A
    `raw` term's function returns the log-density itself; a raw prior declares the parameters in `domains`.
    """

    name: str
    kind: Literal["prior", "likelihood", "derived"]
    function: Function
    raw: bool = False
    domains: Mapping[str, Domain] = field(default_factory=dict)
    normalized: bool = False  # The user asserts that a raw term includes its normalizing constant.
    default_name: str | None = None  # Set if the user gave no name. In a sum, a duplicate gets this and a suffix.
    is_shared: bool = False  # Renaming left the term unchanged, so a sum counts its copies once.
    initial_values: Mapping[str, np.ndarray] = field(default_factory=dict)  # Of declared parameters on the real line.
    fixed_elements: Mapping[str, tuple[ElementIndex, ...]] = field(default_factory=dict)  # By declared parameter.

    @property
    def declares(self) -> tuple[str, ...]:
        """The parameters that the term introduces."""
        return (self.name,) if self.kind == "prior" and not self.raw else tuple(self.domains)

    @property
    def defines(self) -> tuple[str, ...]:
        """The parameters, or the derived quantity, that the term introduces."""
        return (self.name,) if self.kind == "derived" else self.declares

    @property
    def observes(self) -> bool:
        """Whether the term scores the data that it is named after."""
        return self.kind == "likelihood" and not self.raw

    @property
    def integral(self) -> Marginalization | None:
        """The function, if the term is an integral over parameters. Such a term counts as a raw likelihood."""
        return self.function if isinstance(self.function, Marginalization) else None

    @property
    def label(self) -> str:
        """How messages refer to the term."""
        if self.integral:
            return self.name
        return f"derived quantity {self.name!r}" if self.kind == "derived" else f"{self.kind} {self.name!r}"
