"""Pickling and copying containers."""
