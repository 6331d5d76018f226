"""Jaxpr utilities, the primitive table, the cost model, and dependency and affine analysis."""
