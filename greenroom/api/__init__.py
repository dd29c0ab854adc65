"""The engine, and the handles through which callers use its models.

`Engine.load` takes a `Loadable` (handle.py), which gives a definition for the registry to serve and
names the handle that callers get; loaded.py keeps both. The kinds are tensor models (tensor.py,
sequence.py), `@batched` functions (batched.py), language models (llm/) and encoders (encoders/).

A handle's call submits one request to its endpoint's scheduler and awaits the reply. streaming.py
and map.py do the same for many responses and for many requests.

All of that runs on the engine's event loop. Other threads reach it through loops.py: sync.py builds
`.sync` on it, and function_queue.py gives a `@batched` function one queue for the whole process.
"""
