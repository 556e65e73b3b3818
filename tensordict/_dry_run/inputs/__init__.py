"""From annotations to values: which dimensions there are, their sizes, and the tensors."""
