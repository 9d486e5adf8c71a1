"""`python -m sora_det` is `sora-det`."""

import sys

from sora_det.cli.main import main

sys.exit(main())
