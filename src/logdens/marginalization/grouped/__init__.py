"""Marginalization of group effects: a proof that the integral factorizes by group, and a quadrature for each group."""
