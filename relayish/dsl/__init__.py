"""Reads Python source into IR, through `ast` and never `exec`."""
