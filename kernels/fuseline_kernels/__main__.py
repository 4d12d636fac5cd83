"""`python -m fuseline_kernels build`: fills the kernel cache ahead of time. It needs no GPU."""

import argparse
import sys

from .build import ARCHITECTURES, KernelBuildError, build


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fuseline_kernels")
    command = parser.add_subparsers(required=True).add_parser(
        "build", help="compile the kernels into FUSELINE_KERNEL_CACHE (default: ~/.cache/fuseline)"
    )
    command.add_argument(
        "--arch", nargs="+", action="extend", metavar="sm_XX", help=f"default: {' '.join(ARCHITECTURES)}"
    )
    try:
        for architecture in parser.parse_args().arch or ARCHITECTURES:
            print(build(architecture), flush=True)
    except KernelBuildError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
