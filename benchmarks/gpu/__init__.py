"""Gradients, NUTS and quadrature on an accelerator and on the CPU, beside NumPyro. Run `python -m benchmarks.gpu`."""
