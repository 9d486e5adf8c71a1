"""Targets, label assignment and losses."""
