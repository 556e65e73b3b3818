"""Dry runs: call marked code on tiny tensors made from its annotations, and report mistakes."""
