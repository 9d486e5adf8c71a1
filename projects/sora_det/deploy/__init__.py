"""Exporting, checking and quantising models, and the bridge to mmdeploy."""
