"""Integrating parameters out of a kernel."""
