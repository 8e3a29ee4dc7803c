"""`relayish verify`: a model file against its own runtime."""
