"""`python -m tensordict`."""

import sys

from tensordict._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
