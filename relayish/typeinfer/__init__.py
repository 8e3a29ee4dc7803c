"""Finds every type, shape and dtype, and checks that matches are exhaustive."""
