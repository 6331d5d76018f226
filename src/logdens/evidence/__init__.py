"""Normalizing constants: quadrature, closed forms, bridge sampling and model comparison."""
