"""Terms, data binding, the kernel and its unconstrained density."""
