"""The schedulers, as actors on the caller's event loop.

    caller -> scheduler -> batcher -> instance -> collector -> model
                  |           |
                  +-----------+-----> endpoint -> caller

A model's `endpoint` holds its live requests, and is the only place where one ends. Each load of the
model has a scheduler, which admits requests and decides where they wait. A `batcher` cuts batches
from a queue by a policy, and an `instance` runs them on one copy of the model. The `registry` loads
and unloads models. `messages` has all that these may say to each other, so read it first.
"""
