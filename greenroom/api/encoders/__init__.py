"""Text encoders: `models` says which checkpoint to load and how, and `handles` how to call it."""
