"""`python -m fuseline`."""

import sys

from fuseline.cli import main

if __name__ == "__main__":
    sys.exit(main())
