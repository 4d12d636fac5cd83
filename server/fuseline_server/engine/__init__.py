"""The process that owns the device. It works per batch, and never per call."""
