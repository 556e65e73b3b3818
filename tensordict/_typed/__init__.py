"""Containers with declared fields: `TensorClass` and `TypedTensorDict`."""
