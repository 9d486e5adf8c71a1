"""Boxes, images, files and errors: what every other part builds on. Nothing here imports torch."""
