"""Cutting large images into tiles, and merging their detections."""
