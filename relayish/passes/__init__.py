"""Transformations from IR to IR, one job a pass. `pipeline` gives their order."""
