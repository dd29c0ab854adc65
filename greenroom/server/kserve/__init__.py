"""The KServe v2 protocol, with Triton's extensions.

`http_routes` and `grpc_routes` parse a request into an `InferCall`. `service` finds its model and
wraps it as a `ServedModel`, which shows any kind of model as named tensors in and out.
"""
