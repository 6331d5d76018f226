"""Utilities for every layer: errors, precision, the program cache, worker threads, archives, tables and plots."""
