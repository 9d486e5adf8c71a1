"""One module per annotation format, and what they share."""
