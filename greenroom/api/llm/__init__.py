"""Language models: what to load, and the handle that generates."""
