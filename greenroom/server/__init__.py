"""An engine behind HTTP and gRPC, for the clients of Triton and OpenAI."""
