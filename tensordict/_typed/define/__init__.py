"""Building typed classes from class statements."""
