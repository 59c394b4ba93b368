"""`python -m attn_backend` is the `attn-backend` command."""

import sys

from attn_backend.cli import main

if __name__ == "__main__":
    sys.exit(main())
