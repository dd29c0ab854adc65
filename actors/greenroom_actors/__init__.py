"""Config, requests, schedulers, collectors and instances. Private: import `greenroom`."""
