"""The endpoint: where a model's requests are admitted, tracked and ended."""
