"""The Fuseline server. Its interface is the `fuseline-server` command; nothing here is public API."""

__all__: list[str] = []
