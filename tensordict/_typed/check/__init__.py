"""Checking values against annotations."""
