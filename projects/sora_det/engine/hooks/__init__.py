"""The Runner's hooks."""
