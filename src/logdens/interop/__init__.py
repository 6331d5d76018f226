"""Conversion between kernels and NumPyro models."""
