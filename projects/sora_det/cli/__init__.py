"""Argument parsing. Each command imports its work only when it runs."""
