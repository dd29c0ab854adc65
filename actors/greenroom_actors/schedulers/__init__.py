"""The four schedulers: dynamic, sequence, ensemble and generation."""
