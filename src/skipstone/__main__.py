"""`python -m skipstone` is the `skipstone` command."""

import sys

from skipstone.cli import main

if __name__ == "__main__":
    sys.exit(main())
