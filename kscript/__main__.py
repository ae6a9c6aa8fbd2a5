"""`python -m kscript`."""

import sys

from kscript.cli import main

if __name__ == "__main__":
    sys.exit(main())
