"""The paged KV cache's bookkeeping. Its memory is in the backend."""
