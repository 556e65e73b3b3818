"""Containers whose data stays in a file or on a server."""
