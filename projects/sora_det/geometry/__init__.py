"""Boxes and detections: overlap, NMS, transforms and resizing. Nothing here imports torch."""
