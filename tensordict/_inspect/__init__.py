"""Seeing the data: summaries of values, the search for NaNs, and the differences of two trees."""
