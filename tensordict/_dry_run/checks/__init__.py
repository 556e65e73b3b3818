"""What counts as a mistake: a wrong result, an exception, or an operation that is silently off."""
