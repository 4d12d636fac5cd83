"""gRPC in, engine requests out. Only this package imports grpc."""
