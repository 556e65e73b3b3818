"""Mapping a function over chunks of a container, in worker processes."""
