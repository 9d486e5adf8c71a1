"""Drawings, plots and reports."""
