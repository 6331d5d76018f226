"""Execution of chains: compiled loops, threads, vectorization, sharding and checkpoints."""
