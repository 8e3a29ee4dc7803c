"""A lowered model as one object file with a C interface. docs/deploy.md describes that."""
