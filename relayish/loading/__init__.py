"""From what a user names on a command line or at a prompt to a model, and views of it."""
