"""One language model across several processes, on torch.distributed."""
