"""Necks, which mix a backbone's maps for the head."""
