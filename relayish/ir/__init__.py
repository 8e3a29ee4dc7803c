"""The intermediate representation: dimensions, types, nodes, traversal, builder and printer."""
