"""`greenroom serve`: what it loads, and the servers that it runs."""
