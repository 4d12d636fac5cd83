"""Generated from protos/fuseline/open_inference/v2 by `make protos`."""
