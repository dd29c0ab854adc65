"""The places where a model can run: a thread, or the event loop."""
