"""Whole networks: one-stage and two-stage."""
