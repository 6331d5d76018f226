"""Tempered sequential Monte Carlo (SMC), for posteriors with several modes."""
