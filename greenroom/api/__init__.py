"""The engine, and the handles through which callers use its models."""
