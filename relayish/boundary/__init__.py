"""How Python values enter a model, and how results leave it."""
