"""The ways to a server: gRPC streams, and shared memory."""
