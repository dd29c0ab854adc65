"""An instance: one copy of a model, the executor it runs on, and the actor that drives it."""
