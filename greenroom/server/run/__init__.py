"""`greenroom serve`: `sources` loads what it was given, and `server` serves it until a signal."""
