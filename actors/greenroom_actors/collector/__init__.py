"""From the inputs of requests to a batch, and from its outputs back to responses."""
