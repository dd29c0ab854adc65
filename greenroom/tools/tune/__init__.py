"""`greenroom tune`: replays traffic through the real scheduler, on virtual time."""
