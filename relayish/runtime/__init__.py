"""Loads an artefact into this process and calls it. Nothing here needs the compiler."""
