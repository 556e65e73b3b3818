"""Modules that read and write containers."""
