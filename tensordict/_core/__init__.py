"""Keys, layouts, indices and the `Node` primitives that everything else is written against."""
