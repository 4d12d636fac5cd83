"""The `fuseline` command."""

from fuseline.cli.run import main

__all__ = ["main"]
