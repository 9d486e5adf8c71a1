"""Scoring detections as each benchmark does. Nothing here imports torch."""
