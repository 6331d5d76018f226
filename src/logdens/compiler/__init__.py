"""Likelihood rewrites: sufficient statistics, fusion, hoisting and numerically stable links."""
