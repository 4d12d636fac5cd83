"""How calls travel: on open streams, in chunks over several connections, or through shared memory."""
