"""Sequences of different lengths: padding, ragged tensors and collation."""
