"""`python -m rwrl_data` is the command `rwrl-data`."""

import sys

from rwrl_data.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
