"""Walking and rebuilding trees of entries: batch operations, joins and casts."""
