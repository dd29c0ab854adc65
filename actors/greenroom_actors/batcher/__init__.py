"""The batcher: a queue of requests, and the policy that cuts it into batches."""
