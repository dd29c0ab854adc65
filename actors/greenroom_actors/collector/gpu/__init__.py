"""The collector of an instance on a GPU."""
