"""Containers across the ranks of `torch.distributed`."""
