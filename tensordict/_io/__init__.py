"""Containers in files and in shared memory."""
