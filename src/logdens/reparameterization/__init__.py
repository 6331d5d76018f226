"""Transport maps for latent blocks, and their estimators."""
