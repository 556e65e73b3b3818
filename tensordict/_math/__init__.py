"""Arithmetic, comparisons, reductions and gradients over the leaves of a tree."""
