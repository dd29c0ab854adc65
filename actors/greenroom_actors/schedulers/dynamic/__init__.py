"""Dynamic batching: stateless requests, batched as they come."""
