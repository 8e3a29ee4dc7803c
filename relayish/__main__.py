"""`python -m relayish`."""

import sys

from relayish.cli import main

sys.exit(main())
