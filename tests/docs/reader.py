"""Does what a reader would: runs a page's blocks in order, given as JSON on standard input."""

import json
import os
import subprocess
import sys
import types

from fuseline import AsyncClient, Client


def main():
    # A client that names no target must reach the page's server, not one that the developer has running.
    for client in (Client, AsyncClient):
        client.__init__.__defaults__ = (os.environ["FUSELINE_SERVER"], *client.__init__.__defaults__[1:])
    sys.path[0] = ""
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    for block in json.load(sys.stdin):
        print(f"--- {block['page']}:{block['line']}", flush=True)
        if block["language"] == "sh":
            subprocess.run(["bash", "-euo", "pipefail", "-xc", block["code"] + "wait"], check=True)
        else:
            # Blank lines give a traceback the page's own line numbers.
            exec(compile("\n" * block["line"] + block["code"], block["page"], "exec"), vars(script))


main()
