"""The interactive prompt, and what it shares with the command line: finding and viewing models."""
