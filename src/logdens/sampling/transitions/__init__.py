"""Markov transitions: the protocol, and NUTS."""
