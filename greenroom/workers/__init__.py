"""Instances outside this process: in child processes, or in Ray actors."""
