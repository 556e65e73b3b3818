"""Conversions to and from Python objects, arrays and tables."""
