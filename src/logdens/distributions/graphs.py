"""Weighted undirected graphs, with their connected components and a sparse factor of their Laplacian."""

__lazy_modules__ = ["scipy", "scipy.sparse.csgraph", "scipy.sparse.linalg"]

import hashlib
from dataclasses import dataclass, field

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, laplacian
from scipy.sparse.linalg import splu

from logdens.core.cache import Cache
from logdens.core.errors import ModelError
from logdens.core.precision import has_tracer
from logdens.distributions.arguments import ArrayInput, as_real_array, as_shape
from logdens.distributions.conditions import ROUNDING_TOLERANCE

type Adjacency = ArrayInput | sparse.sparray | sparse.spmatrix


@dataclass(frozen=True)
class Graph:
    """A graph with Laplacian Q. Graphs compare and hash by `digest`, so one can be static data in a pytree.

    Each component has one anchor node. Without the anchors Q is positive definite, and equals `L D L'` for a diagonal
    D and an L that is unit lower triangular in some order of the nodes.

    Attributes:
        digest: A hash of the node count, the edges and the weights.
        edges: The two nodes of each edge, shaped `(2, edge_count)`.
        weights: The weight of each edge.
        components: For each node, the index of its connected component.
        component_sizes: For each component, its node count.
        is_anchor: For each node, whether it is the last of its component.
        log_determinant: The log of the product of the non-zero eigenvalues of Q.
        inverse_root_pivots: For each node, `D ** -0.5`, or 0 at an anchor.
        factor_indices: The row and column nodes of L's off-diagonal entries, in the order of back substitution.
        factor_values: The values of those entries.
    """

    digest: str
    edges: np.ndarray = field(compare=False, repr=False)
    weights: np.ndarray = field(compare=False, repr=False)
    components: np.ndarray = field(compare=False, repr=False)
    component_sizes: np.ndarray = field(compare=False, repr=False)
    is_anchor: np.ndarray = field(compare=False, repr=False)
    log_determinant: float = field(compare=False, repr=False)
    inverse_root_pivots: np.ndarray = field(compare=False, repr=False)
    factor_indices: np.ndarray = field(compare=False, repr=False)
    factor_values: np.ndarray = field(compare=False, repr=False)

    @property
    def node_count(self) -> int:
        return len(self.components)

    @property
    def component_count(self) -> int:
        return len(self.component_sizes)

    @property
    def rank(self) -> int:
        return self.node_count - self.component_count


# A term's function constructs its distribution again in every trace, and the factorization is the costly part.
_graphs: Cache[Graph] = Cache(8)


def parse_adjacency(adjacency: Adjacency, num_nodes: int | None) -> Graph:
    """The graph of a symmetric matrix of non-negative weights with a zero diagonal. Raises `ModelError` otherwise."""
    _require_concrete("adjacency", adjacency)
    matrix: sparse.sparray = adjacency if sparse.issparse(adjacency) else as_real_array(adjacency, "ICAR's adjacency")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ModelError(
            f"ICAR's adjacency must be a square matrix; got shape {matrix.shape}. Pass pairs of nodes as edges=."
        )
    if num_nodes is not None and as_shape((num_nodes,), "ICAR's num_nodes") != matrix.shape[:1]:
        raise ModelError(f"ICAR's adjacency has shape {matrix.shape}, but num_nodes is {num_nodes}.")
    matrix = sparse.csr_array(matrix, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    rows, columns, weights = sparse.find(matrix)
    mirrored = matrix[columns, rows] if len(rows) else weights
    for requirement, is_violated in {
        "be finite and non-negative": ~np.isfinite(weights) | (weights < 0),
        "have a zero diagonal": rows == columns,
        "be symmetric": ~np.isclose(weights, mirrored, rtol=ROUNDING_TOLERANCE, atol=0),
    }.items():
        if is_violated.any():
            index = np.argmax(is_violated)
            raise ModelError(
                f"ICAR's adjacency must {requirement}, but adjacency[{rows[index]}, {columns[index]}] is "
                f"{weights[index]:g}. It holds the weight of each pair of neighbours in both orders, and 0 elsewhere."
            )
    is_upper = rows < columns
    return _get_graph(matrix.shape[0], np.stack([rows, columns])[:, is_upper], weights[is_upper])


def parse_edges(edges: ArrayInput, num_nodes: int | None) -> Graph:
    """The graph of pairs of node indices, where a repeated or reversed pair counts once. Raises `ModelError`."""
    _require_concrete("edges", edges)
    pairs = np.asarray(as_real_array(edges, "ICAR's edges"))
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise ModelError(
            f"ICAR's edges must have shape (edge_count, 2); got shape {pairs.shape}. "
            "Join two arrays of nodes with np.column_stack."
        )
    limit = np.inf if num_nodes is None else as_shape((num_nodes,), "ICAR's num_nodes")[0]
    is_index = (np.floor(pairs) == pairs) & (pairs >= 0) & (pairs < limit)
    bounds = "from 0" if num_nodes is None else f"from 0 to num_nodes - 1 = {limit - 1}"
    for requirement, is_violated in {
        f"hold integer node indices {bounds}": ~is_index.all(1),
        "join two different nodes": pairs[:, 0] == pairs[:, 1],
    }.items():
        if is_violated.any():
            index = np.argmax(is_violated)
            raise ModelError(
                f"ICAR's edges must {requirement}, but row {index} is ({pairs[index, 0]:g}, {pairs[index, 1]:g})."
            )
    pairs = np.unique(np.sort(pairs.astype(np.int64), 1), axis=0)
    nodes = np.unique(pairs)
    if num_nodes is None and len(missing := np.flatnonzero(nodes != np.arange(len(nodes)))):
        raise ModelError(
            f"Node {missing[0]} is in none of ICAR's edges. If the indices start at 1, subtract 1. If the node has no "
            "neighbours, pass num_nodes."
        )
    return _get_graph(len(nodes) if num_nodes is None else int(limit), pairs.T, np.ones(len(pairs)))


def _require_concrete(name: str, value: Adjacency) -> None:
    if has_tracer(value):
        raise ModelError(
            f"ICAR's {name} must be a constant, since the graph sets the parameter's dimension, but it is traced. "
            f"Do not bind it with .given(): keep it in a NumPy or SciPy variable that the function reads, as in "
            f"`lambda scale: ld.ICAR(scale, {name}={name})`."
        )


def _get_graph(node_count: int, edges: np.ndarray, weights: np.ndarray) -> Graph:
    if not len(weights):
        raise ModelError("ICAR's graph must have at least one edge; got none.")
    edges = np.ascontiguousarray(edges, np.int32)
    digest = hashlib.sha256(np.int64(node_count).tobytes() + edges.tobytes() + weights.tobytes()).hexdigest()
    return _graphs.get(digest, lambda: _factorize_graph(digest, node_count, edges, weights))


def _factorize_graph(digest: str, node_count: int, edges: np.ndarray, weights: np.ndarray) -> Graph:
    upper = sparse.csr_array((weights, tuple(edges)), shape=(node_count, node_count))
    components = connected_components(upper, directed=False)[1]
    is_anchor = np.zeros(node_count, bool)
    is_anchor[node_count - 1 - np.unique(components[::-1], return_index=True)[1]] = True
    free_nodes, sizes = np.flatnonzero(~is_anchor), np.bincount(components)
    reduced = sparse.csc_array(laplacian(upper + upper.T))[free_nodes][:, free_nodes]
    # With a symmetric ordering and no row pivoting, the LU factors of a positive definite matrix are L and D L'.
    factors = splu(reduced.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True})
    nodes, pivots = free_nodes[np.argsort(factors.perm_c)].astype(np.int32), factors.U.diagonal()
    inverse_root_pivots = np.zeros(node_count)
    inverse_root_pivots[nodes] = pivots**-0.5
    entries = sparse.tril(factors.L, -1, format="csr").tocoo()
    # The matrix-tree theorem: a component's eigenvalue product is its size times the determinant without the anchor.
    log_determinant = float(np.log(pivots).sum() + np.log(sizes).sum())
    indices, values = nodes[np.column_stack([entries.row, entries.col])[::-1]], entries.data[::-1].copy()
    return Graph(
        digest, edges, weights, components, sizes, is_anchor, log_determinant, inverse_root_pivots, indices, values
    )
