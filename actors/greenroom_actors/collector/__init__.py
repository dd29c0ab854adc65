"""From the inputs of requests to a batch, and from its outputs back to responses.

A request is checked as it is admitted (`validate`), and gets an `InputSpec`: all that schedulers
need to know about its tensors. Later, each instance's `Collector` (`base`) gathers a batch's
inputs and scatters its outputs. `BatchLayout` says where each request's elements lie, and `host`
or `gpu` moves the bytes, with `gather` on the way in and `splitting` on the way out. `items` does
the same for the plain objects of a `@batched` function.

Inputs are borrowed from their callers. Outputs are always copied, so that a response shares no
memory with the model or with another response.
"""
