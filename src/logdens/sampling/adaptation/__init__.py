"""Warm-up: adaptation of the step size and the whitening transform."""
