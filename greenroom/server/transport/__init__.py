"""Sockets, HTTP/1 and gRPC, on the engine's own loop. It knows nothing of models.

A `Listener` accepts connections and gives each a session. The session of `asgi` speaks HTTP/1 to an
ASGI app, for `greenroom serve`. That of `grpc` speaks HTTP/2, and hands each call to a function.
Both leave HTTP's framing and flow control to httpunk, which only `library` imports.
"""
