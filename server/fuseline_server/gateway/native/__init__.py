"""The RPCs of `fuseline.v1.Fuseline`."""
