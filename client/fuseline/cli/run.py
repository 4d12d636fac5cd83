"""Run a verb, and turn whatever stops it into one line and an exit code."""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from fuseline.cli.arguments import parse
from fuseline.cli.exits import Exit
from fuseline.errors import FuselineError


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    # Verbs are imported on demand, so that `health` pays for no other verb's libraries.
    module, _, function = options.handler.partition(":")
    verb = getattr(importlib.import_module(f"fuseline.cli.{module}"), function)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell(f"warning: {message}")
            code: Exit = verb(options)
        sys.stdout.flush()
    except FuselineError as error:
        _tell(f"{error.code.name}: {error}")
        return Exit.for_status(error.code)
    except ValueError as error:
        _tell(str(error))
        return Exit.BAD_INPUT
    except BrokenPipeError:
        # As after `| head`. Python would otherwise complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.FAILED
    except (OSError, MemoryError) as error:
        _tell(str(error) or "out of memory")
        return Exit.FAILED
    except KeyboardInterrupt:
        _tell("interrupted")
        return Exit.INTERRUPTED
    return code


def _tell(message: str) -> None:
    print("fuseline:", " ".join(message.splitlines()), file=sys.stderr)
