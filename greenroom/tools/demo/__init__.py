"""`greenroom demo`: one real model, served three ways.

`workload` has the model and its load. `show` runs each way and prints the results, or `live` keeps
a load running under the dashboard.
"""
