"""Type aliases for values whose structure a type checker cannot express."""

from typing import Any

# Nested containers and registered nodes, with arrays at the leaves.
type PyTree = Any
# The result of `json.loads`. The reader of each file format validates its structure.
type JSONValue = Any
# A `jax.tree_util.PyTreeDef`, which is an extension class without a type stub.
type TreeStructure = Any
