"""Resident layers, admission, batching and the one runner that drives the device."""
