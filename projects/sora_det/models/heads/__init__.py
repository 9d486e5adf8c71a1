"""Heads, and decoding their output into boxes."""
