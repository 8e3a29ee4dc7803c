"""The reference semantics, on NumPy."""
