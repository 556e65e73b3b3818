"""Private names of PyPI's tensordict that other libraries use. Nothing else here calls them."""
