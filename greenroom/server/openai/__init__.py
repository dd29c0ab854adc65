"""OpenAI's routes: models, completions, chat completions and embeddings.

`routes` parses a body from `requests`, `choices` runs its generations, and `replies` writes them.
"""
