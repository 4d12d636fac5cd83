"""Shortens gRPC's keep-alives. Both ends keep in proportion, or the server would find the pings too many."""

HASTE = 15


def hastened(options):
    def is_a_wait(name):
        return name.endswith("_ms") and ("keepalive" in name or "ping" in name)

    return tuple((name, value // HASTE if is_a_wait(name) else value) for name, value in options)
