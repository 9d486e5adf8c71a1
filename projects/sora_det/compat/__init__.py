"""Repairs to upstream packages, each with a test that shows the fault it repairs."""
