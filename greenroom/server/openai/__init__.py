"""The OpenAI routes: models, completions, chat completions and embeddings."""
