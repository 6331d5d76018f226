"""The exact integral over Gaussian effects, from sufficient statistics that are computed once for each data set."""
