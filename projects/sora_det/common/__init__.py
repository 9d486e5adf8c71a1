"""Errors, files, limits, caches and progress. Nothing here imports torch."""
