"""The kinds of entry. Each says for itself how it is measured, indexed, joined and written."""
