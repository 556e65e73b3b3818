"""Algorithms on trees of nodes. They use primitives only, never a public member."""
