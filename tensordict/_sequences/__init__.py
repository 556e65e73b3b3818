"""Batches of sequences: lengths, padding, packing, micro-batches and groups of rows."""
