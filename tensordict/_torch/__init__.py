"""Every use of torch's private names, under names that say what they are for.

This is the lowest layer: it imports nothing else of the library. `tests/torch_internals` states
each thing that it takes for granted, so run those tests first on a new release of torch.
"""
