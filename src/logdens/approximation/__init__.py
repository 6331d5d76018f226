"""Gaussian approximations: Laplace and ADVI."""
