"""Checks of draws and of models."""
