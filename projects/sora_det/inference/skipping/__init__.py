"""Skipping empty ground: a gate says where objects may be, and the network runs only on patches around those."""
