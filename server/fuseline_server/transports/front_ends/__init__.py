"""Processes that share the port and do gRPC's work, since one event loop can move only so many messages.

A front end knows no method. For each RPC it hands the engine's process one end of a new `Pipe`, and relays
raw messages. The usual handlers answer there, so tokens, limits, metrics and the drain stay in one place.
"""
