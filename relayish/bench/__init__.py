"""`relayish bench`: checks a model's outputs, then times it beside other runtimes. Internal."""
