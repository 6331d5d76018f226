"""L-BFGS, the mode search, and detection of improper posteriors."""
