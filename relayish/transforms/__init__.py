"""The public functions that make one model of another."""
