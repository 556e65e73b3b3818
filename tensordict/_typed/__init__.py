"""Containers with declared fields: `TensorClass` and `TypedTensorDict`.

`hints` and `schema` describe a class, `check` tests values against that description, `base` is what
the instances of both containers share, and `define` builds a class from its statement.
"""
