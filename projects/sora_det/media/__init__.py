"""Pixels and what is known of them: photos, rasters and video."""
