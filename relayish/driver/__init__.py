"""Joins the layers: from a function and its arguments to a result."""
