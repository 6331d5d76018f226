"""How a transport map divides the unconstrained vector into panels, a border and hyperparameters."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from logdens.model.parameter_layout import ParameterBlock, ParameterLayout, Shape
from logdens.reparameterization import banded
from logdens.reparameterization.arrays import Array, get_namespace


@dataclass(frozen=True)
class Segment(ParameterBlock):
    """One parameter's unconstrained elements, as groups. Both of its shapes are that in which the map arranges them."""

    @staticmethod
    def from_shape(name: str, shape: Shape, start: int) -> "Segment":
        return Segment(name, shape, shape, start)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def indices(self) -> np.ndarray:
        return np.arange(self.start, self.start + self.size).reshape(self.shape)

    @property
    def group_axis(self) -> int:
        """The longest axis, which is taken to run over groups or time steps."""
        return int(np.argmax(self.shape))

    @property
    def group_count(self) -> int:
        return self.shape[self.group_axis]


@dataclass(frozen=True)
class Panel:
    """Latent parameters with one entry per group, laid out together as a `(components, groups)` matrix.

    The map couples each group to the next `lag_count` groups. With none, its precision matrix is block-diagonal.
    """

    segments: tuple[Segment, ...]
    lag_count: int = 0
    probe_period: int = 1  # Groups this far apart are not coupled, so one Hessian product measures them all.
    is_exact: bool = True  # Whether the band holds all coupling between the panel's elements.

    @property
    def group_count(self) -> int:
        return self.segments[0].group_count

    @property
    def component_count(self) -> int:
        return sum(segment.size for segment in self.segments) // self.group_count

    @property
    def form(self) -> str:
        """The structure of the precision matrix that the map uses."""
        if self.lag_count:
            return "dense" if self.is_dense else "banded"
        return "diagonal" if self.component_count == 1 else "block-diagonal"

    @property
    def is_dense(self) -> bool:
        """Whether all groups are coupled. The map then stores the full `(n, n, 1)` matrix in place of the band."""
        return 0 < self.lag_count == self.group_count - 1

    @property
    def band_width(self) -> int:
        return (self.lag_count + 1) * self.component_count

    @property
    def diagonal_mask(self) -> np.ndarray:
        """Which entries of a stored band are on the matrix's diagonal. It broadcasts to the band."""
        return np.eye(self.band_width if self.is_dense else 1, self.band_width, dtype=bool)[..., None]

    def scale_band(self, band: Array, scale: Array) -> Array:
        """The stored band of `D A D`, given that of `A` and the diagonal of `D` in band order."""
        column_scales = scale[None] if self.is_dense else banded.stack_windows(scale, self.band_width)
        scales = scale[:, None] * column_scales
        return band * scales

    @cached_property
    def indices(self) -> np.ndarray:
        """The index of each element in the unconstrained vector, shaped `(components, groups)`."""
        return np.asarray(self.gather_matrix({segment.name: segment.indices for segment in self.segments}))

    def get_diagonal[Band: Array](self, band: Band) -> Band:
        """The diagonal of a stored band, in band order."""
        return cast(Band, (band * self.diagonal_mask).sum(axis=1))

    def multiply_band(self, band: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """The product of the symmetric matrix of a stored band with a `vector` in band order."""
        if self.is_dense:
            return band[..., 0] @ vector
        product = np.asarray(banded.multiply_upper(band, vector))
        for offset in range(1, min(self.band_width, len(band))):
            product[offset:] += band[:-offset, offset] * vector[:-offset]
        return product

    @property
    def direction_count(self) -> int:
        return self.component_count * min(self.probe_period, self.group_count)

    def build_directions(self, dim: int) -> np.ndarray:
        """The rows whose products with a precision matrix determine the band. Distant groups share a row."""
        period, directions = min(self.probe_period, self.group_count), np.zeros((self.direction_count, dim))
        rows = np.arange(self.component_count)[:, None] * period + np.arange(self.group_count) % period
        # With random signs, the coupling that a truncated band omits cancels instead of accumulating.
        directions[rows, self.indices] = np.random.default_rng(0).choice([-1.0, 1.0], self.group_count)
        return directions

    def read_band[Band: Array](self, products: Band) -> Band:
        """The stored band of a precision matrix, from its `products` with the rows of `build_directions`."""
        xp, rows = get_namespace(products), self.gather_rows(products)
        signs = self.gather_rows(self.build_directions(products.shape[1]))
        if self.is_dense:
            return xp.matmul(signs[..., 0].T, rows[..., 0])[..., None]
        padded = xp.pad(rows, ((0, 0), (0, self.band_width - 1), (0, 0)))
        windows = (padded[:, offset : offset + rows.shape[1]] for offset in range(self.band_width))
        return xp.stack([(signs * window).sum(axis=0) for window in windows], axis=1)

    def gather_rows(self, rows: Array) -> Array:
        """The panel's elements in each of the unconstrained vectors `rows`, shaped `(count, n, batch)`."""
        xp, count, parts = get_namespace(rows), len(rows), []
        for each in self.segments:
            moved = xp.moveaxis(rows[:, each.span].reshape(count, *each.shape), 1 + each.group_axis, -1)
            parts.append(moved.reshape(count, each.size // self.group_count, self.group_count))
        matrices = xp.concatenate(parts, axis=1)
        return matrices.swapaxes(1, 2).reshape(count, self.indices.size, 1) if self.lag_count else matrices

    def gather_matrix(self, values: Mapping[str, Array]) -> Array:
        """The `(components, groups)` matrix of the parameters' `values`."""
        xp = get_namespace(values[self.segments[0].name])
        moved = (xp.moveaxis(values[segment.name], segment.group_axis, -1) for segment in self.segments)
        return xp.concatenate([value.reshape(-1, self.group_count) for value in moved])

    def split_matrix(self, matrix: Array) -> dict[str, Array]:
        """The inverse of `gather_matrix`."""
        ends = np.cumsum([segment.size // self.group_count for segment in self.segments])
        xp, values = get_namespace(matrix), {}
        for segment, rows in zip(self.segments, xp.split(matrix, ends[:-1]), strict=True):
            other_axes = np.delete(segment.shape, segment.group_axis).tolist()
            values[segment.name] = xp.moveaxis(rows.reshape(*other_axes, self.group_count), -1, segment.group_axis)
        return values

    def to_band_order[Matrix: Array](self, matrix: Matrix) -> Matrix:
        """A `(components, groups)` matrix as `(n, batch)`: one problem per group, or one for the whole series."""
        return cast(Matrix, matrix.T.reshape(-1, 1)) if self.lag_count else matrix

    def from_band_order(self, vector: Array) -> Array:
        """The inverse of `to_band_order`."""
        return vector.reshape(self.group_count, -1).T if self.lag_count else vector


@dataclass(frozen=True)
class TermGroup:
    """Terms whose curvature scales as one with the hyperparameters. `parameters` are those that they read."""

    terms: tuple[str, ...]
    parameters: frozenset[str]
    is_latent_prior: bool
    # A hyperparameter with one element for each element of a latent parameter, as in a horseshoe: (latent, scale).
    local_scale: tuple[Segment, Segment] | None = None
    # Whether it is one multivariate normal prior for all groups. Its precision is then exact, correlations included.
    has_shared_precision: bool = False
    # Whether it is a normal prior that follows no power law, so that the map differentiates it at each evaluation.
    is_traced: bool = False

    def reads_any(self, segments: tuple[Segment, ...]) -> bool:
        return any(segment.name in self.parameters for segment in segments)


@dataclass(frozen=True)
class Partition:
    """The static structure of a transport map, which keys its compiled programs.

    The `panels` are standardized given the `border` and the hyperparameters. If `is_joint`, the border is standardized
    too, by its Schur complement. All other `segments` pass through unchanged.
    """

    segments: tuple[Segment, ...]
    panels: tuple[Panel, ...]
    border: tuple[Segment, ...]
    hyperparameters: tuple[Segment, ...]
    log_scaled: frozenset[str]  # The positive hyperparameters, whose feature is the log of the constrained value.
    groups: tuple[TermGroup, ...]
    is_joint: bool
    # The non-centred parameters, which all terms but their priors read through a multiplier.
    multiplied: tuple[Segment, ...] = ()
    # The hyperparameters that are warped as log increments.
    increasing: tuple[Segment, ...] = ()

    @property
    def coupled(self) -> tuple[Segment, ...]:
        """The segments of the panels and of the border."""
        return (*(segment for panel in self.panels for segment in panel.segments), *self.border)

    @property
    def standardized(self) -> tuple[Segment, ...]:
        """The segments that the map changes."""
        return self.coupled if self.is_joint else tuple(each for panel in self.panels for each in panel.segments)

    @property
    def scales(self) -> tuple[Segment, ...]:
        """The hyperparameters, the local ones included."""
        return (*self.hyperparameters, *(group.local_scale[1] for group in self.groups if group.local_scale))

    def build_directions(self, group: TermGroup) -> np.ndarray:
        """The rows whose products with the precision matrix of `group` determine its part of the map."""
        dim = ParameterLayout(self.segments).dim
        border = list_indices(tuple(each for each in self.border if each.name in group.parameters))
        parts = (panel.build_directions(dim) for panel in self.panels if group.reads_any(panel.segments))
        return np.vstack([np.arange(dim) == border[:, None], *parts]).astype(float)

    def read_products[Rows: Array](self, group: TermGroup, products: Rows) -> tuple[list[Rows | None], Rows]:
        """Each panel's band and the border's rows of a precision matrix, from the `products` for `build_directions`."""
        xp, start, rows, bands = get_namespace(products), 0, [products[:0]], list[Rows | None]()
        for each in self.border:
            is_read = each.name in group.parameters
            rows.append(products[start : start + each.size] if is_read else xp.zeros((each.size, products.shape[1])))
            start += each.size * is_read
        for panel in self.panels:
            count = panel.direction_count * group.reads_any(panel.segments)
            bands.append(panel.read_band(cast(Rows, products[start : start + count])) if count else None)
            start += count
        return bands, xp.concatenate(rows)

    def split_vector(self, vector: Array) -> dict[str, Array]:
        """The elements of each parameter in an unconstrained vector."""
        return ParameterLayout(self.segments).unpack_vector(vector)


def list_indices(segments: tuple[Segment, ...]) -> np.ndarray:
    """The indices of all elements of `segments` in the unconstrained vector."""
    return np.concatenate([np.zeros(0, int), *(segment.indices.ravel() for segment in segments)])


def build_indicator(segments: Iterable[Segment], dim: int) -> np.ndarray:
    """The unconstrained vector that is 1 on `segments` and 0 elsewhere."""
    indicator = np.zeros(dim)
    indicator[list_indices(tuple(segments))] = 1
    return indicator


def split_values(segments: tuple[Segment, ...], vector: Array) -> dict[str, Array]:
    """The inverse of `join_values`."""
    return ParameterLayout.from_shapes((each.name, each.shape, each.shape) for each in segments).unpack_vector(vector)


def join_values(segments: tuple[Segment, ...], values: Mapping[str, Array]) -> Array:
    """The elements of `segments` in `values`, as one vector."""
    return ParameterLayout(segments).pack_values(values)
