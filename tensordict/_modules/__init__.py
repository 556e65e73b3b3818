"""Moving parameters and state between containers and `nn.Module`s."""
