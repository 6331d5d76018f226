"""Evaluating a fitted model on new data, for `ld.simulate` and `Fit.apply`."""
