"""Writes: values are converted and checked, gathered in a plan, and then committed."""
