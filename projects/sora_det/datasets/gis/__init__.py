"""Rasters with vector layers as training data."""
