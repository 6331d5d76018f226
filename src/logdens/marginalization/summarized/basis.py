"""The Gram matrices of an expanded quadratic, in an affine basis of the effects in which they do not cancel.

The change of basis has determinant 1, so a poor choice costs only rounding error. The null space of a prior on
differences gets coordinates of its own, which stay accurate as that prior's scale tends to 0. The origin moves to a
least-squares fit, for data far from 0. A second origin, which also fits the penalized effects, serves as the scale of
the observations tends to 0.
"""

__lazy_modules__ = ["scipy", "scipy.sparse.linalg"]

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from logdens.marginalization.errors import UnsupportedStructureError
from logdens.marginalization.summarized.expansion import ExpandedQuadratic, Product
from logdens.marginalization.summarized.polynomials import ONE, Polynomial, factorize_indices

# Each direction of a null space adds a dense column. This many cover a daily cycle of hourly values.
_MAX_NULLITY = 24
# A null vector that grows beyond this comes from an explosive recurrence.
_MAX_NULL_ELEMENT = 1e8
# The relative ridge of the least-squares fits, whose columns may be collinear.
_RIDGE = 1e-12
# The most multiplications of one Gram matrix: a few seconds.
_MAX_GRAM_COST = 10**9


class GramMatrices(NamedTuple):
    """The matrix M of the quadratic `-[x, 1] @ M @ [x, 1] / 2`, as entries that are each multiplied by a monomial.

    There are `len(null_basis)` effects, and one further index for each column of `origins`. The original effects are
    `x + null_basis @ x[pinned] + origin`. `noise_scale` is a rough estimate of the observations' sd.
    """

    row: np.ndarray
    column: np.ndarray
    monomial: np.ndarray
    value: np.ndarray
    pinned: np.ndarray
    null_basis: np.ndarray
    origins: np.ndarray
    noise_scale: float


class _Factor(NamedTuple):
    """One side of a product. For each of `monomials`, `matrix` has a column for the constant and for each effect."""

    matrix: "sparse.csr_array"
    monomials: np.ndarray

    @staticmethod
    def from_polynomial(polynomial: Polynomial, effect_count: int) -> "_Factor":
        monomials, codes = factorize_indices(polynomial.monomial)
        (row_count,), columns = polynomial.shape, codes * (effect_count + 1) + polynomial.variable
        if row_count * polynomial.slot_count**2 > _MAX_GRAM_COST or not np.isfinite(polynomial.coefficient).all():
            raise UnsupportedStructureError("The design is too large, or not finite.")
        arrays = polynomial.coefficient.flatten(), columns.ravel(), np.arange(row_count + 1) * polynomial.slot_count
        matrix = sparse.csr_array(arrays, (row_count, len(monomials) * (effect_count + 1)))
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return _Factor(matrix, monomials)

    def change_basis(self, basis: sparse.csr_array) -> sparse.csr_array:
        """Multiply the columns of each monomial by `basis`. `sparse.kron` would take most of a small summary's time."""
        count, blocks = len(self.monomials), np.arange(len(self.monomials))[:, None]
        indices, starts = (basis.indices + blocks * basis.shape[1]).ravel(), basis.indptr[1:] + blocks * basis.nnz
        arrays = np.tile(basis.data, count), indices, np.append(0, starts)
        return self.matrix @ sparse.csr_array(arrays, (count * basis.shape[0], count * basis.shape[1]))

    def split_blocks(self) -> Iterator[tuple[int, np.ndarray, sparse.csr_array]]:
        """Yield each monomial that multiplies an effect, with its constants and its coefficients of the effects."""
        width = self.matrix.shape[1] // len(self.monomials)
        for code in factorize_indices(self.matrix.indices[self.matrix.indices % width > 0] // width)[0]:
            block = self.matrix[:, code * width : (code + 1) * width]
            yield self.monomials[code], block[:, :1].toarray()[:, 0], block[:, 1:]


def compute_gram_matrices(quadratic: ExpandedQuadratic, effect_count: int) -> GramMatrices:
    """Reduce the rows of `quadratic`. Raises `UnsupportedStructureError` if they are too many or not finite."""
    products = quadratic.products
    rights = [_Factor.from_polynomial(each.right, effect_count) for each in products]
    observations, penalties = [], []
    for product, right in zip(products, rights, strict=True):
        for monomial_index, constants, design in right.split_blocks():
            if constants.any() and product.is_square:
                root = np.sqrt(np.abs(product.weight))
                observations.append((root * constants, sparse.diags_array(root) @ design))
            elif monomial_index != ONE or product.left.monomial.any():
                penalties.append(design)
    pinned, null_basis = _find_null_basis(penalties, effect_count)
    linear = sparse.eye_array(effect_count, format="csr")
    if len(pinned):
        linear = linear + sparse.csr_array(null_basis) @ linear[pinned]
    origins = linear @ _fit_origins(observations, penalties, linear)
    constant_row = sparse.csr_array(np.r_[np.zeros(effect_count), np.ones(origins.shape[1])][None])
    basis = sparse.vstack([constant_row, sparse.hstack([linear, sparse.csr_array(origins)], "csr")], "csr")

    parts = []
    for product, right in zip(products, rights, strict=True):
        is_symmetric = product.is_square and np.array_equal(product.left.monomial, product.right.monomial)
        left = right if is_symmetric else _Factor.from_polynomial(product.left, effect_count)
        right_matrix = right.change_basis(basis)
        left_matrix = right_matrix if is_symmetric else left.change_basis(basis)
        gram = (left_matrix.T @ (sparse.diags_array(product.weight) @ right_matrix)).tocoo()
        (left_codes, row), (right_codes, column) = (np.divmod(each, basis.shape[1]) for each in gram.coords)
        monomial = quadratic.table.multiply_monomials(left.monomials[left_codes], right.monomials[right_codes])
        parts += [(row, column, monomial, -gram.data), (column, row, monomial, -gram.data)]
    row, column, monomial, value = map(np.concatenate, zip(*parts, strict=True))
    noise_scale = _estimate_noise_scale(products, rights)
    return GramMatrices(row, column, monomial, value, pinned, null_basis, origins, noise_scale)


def _find_null_basis(penalties: Sequence[sparse.csr_array], effect_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the effects that determine a null vector of a penalty, and those null vectors without these effects."""
    pinned, vectors = [np.zeros(0, int)], [np.zeros((effect_count, 0))]
    is_used = np.zeros(effect_count, bool)
    for design in penalties:
        design = design[np.diff(design.indptr) > 0].sorted_indices()
        # A row of differences determines its last effect from the earlier ones.
        determined, rows = np.unique(design.indices[design.indptr[1:] - 1], return_index=True)
        free = np.setdiff1d(design.indices, determined)
        if 0 < len(free) <= min(_MAX_NULLITY, len(determined)) and not is_used[design.indices].any():
            if design.nnz > design.shape[0] * (_MAX_NULLITY + 1):
                continue
            echelon, null_vectors = design[rows].tocsc(), np.zeros((effect_count, len(free)))
            null_vectors[determined] = -splu(echelon[:, determined], "NATURAL", 0).solve(echelon[:, free].toarray())
            if np.abs(null_vectors).max() < _MAX_NULL_ELEMENT:
                is_used[design.indices] = True
                pinned.append(free)
                vectors.append(null_vectors)
    return np.concatenate(pinned), np.concatenate(vectors, axis=1)


def _fit_origins(
    observations: Sequence[tuple[np.ndarray, sparse.csr_array]],
    penalties: Sequence[sparse.csr_array],
    basis: sparse.csr_array,
) -> np.ndarray:
    """Return as columns the fit of the effects without a penalty, and the fit of all if that is another."""
    if not observations:
        return np.zeros((basis.shape[0], 1))
    constants = np.concatenate([each for each, _ in observations])
    design = sparse.vstack([each for _, each in observations], "csr") @ basis
    is_penalized = np.zeros(basis.shape[0], bool)
    for penalty in penalties:
        is_penalized |= abs(penalty @ basis).sum(axis=0) > _RIDGE * (abs(penalty) @ abs(basis)).sum(axis=0)
    designs = [design @ sparse.diags_array(1.0 * ~is_penalized)]
    if is_penalized[design.indices].any():
        designs.append(design)
    return np.stack([_solve_least_squares(each, -constants) for each in designs], axis=1)


def _estimate_noise_scale(products: Sequence[Product], factors: Sequence[_Factor]) -> float:
    """Return the residual sd of the longest square, regressed on all its other columns; 1 if there is none."""
    squares = [pair for pair in zip(products, factors, strict=True) if pair[0].is_square]
    for product, (matrix, monomials) in sorted(squares, key=lambda pair: -len(pair[0].weight)):
        matrix = sparse.diags_array(np.sqrt(np.abs(2 * product.weight))) @ matrix
        width = matrix.shape[1] // len(monomials)
        norms = np.bincount(matrix.indices, np.square(matrix.data), matrix.shape[1])
        if norms[::width].any():
            is_response = np.arange(len(norms)) == width * norms[::width].argmax()
            response, design = matrix @ is_response, matrix @ sparse.diags_array(1.0 * ~is_response)
            if (freedom := len(response) - np.count_nonzero(norms) + 1) <= 0:
                return float(response.std() or 1)
            residuals = response - design @ _solve_least_squares(design, response)
            return float(np.sqrt(residuals @ residuals / freedom))
    return 1.0


def _solve_least_squares(design: sparse.csr_array, response: np.ndarray) -> np.ndarray:
    gram = (design.T @ design).tocsc()
    diagonal = gram.diagonal()
    regularized = gram + sparse.diags_array(np.where(diagonal > 0, _RIDGE * diagonal, 1.0))
    # Diagonal pivots suffice for a positive definite matrix, and keep the fill-reducing order.
    return np.asarray(splu(regularized.tocsc(), diag_pivot_thresh=0).solve(design.T @ response))
