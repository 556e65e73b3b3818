"""What only programs written for PyPI's tensordict need. Nothing else here calls it."""
