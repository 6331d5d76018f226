"""Markov chain Monte Carlo: transitions, adaptation and execution."""
