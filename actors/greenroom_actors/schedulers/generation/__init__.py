"""In-flight generation: who is in each step, where their keys and values live, and their output."""
