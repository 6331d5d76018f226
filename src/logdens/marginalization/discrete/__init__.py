"""Exact sums over discrete parameters, by variable elimination."""
