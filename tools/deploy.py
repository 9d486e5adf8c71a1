"""Convert a detector with mmdeploy, with its usual arguments."""

import argparse
import sys

from sora_det.cli import deploy
from sora_det.cli.main import execute

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    deploy.add_arguments(parser)
    parser.set_defaults(run=deploy.run)
    sys.exit(execute(parser))
