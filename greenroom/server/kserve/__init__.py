"""The KServe v2 protocol with Triton's extensions: one core, behind HTTP and gRPC."""
