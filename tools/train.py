"""Train a detector, with MMDetection's usual arguments and log."""

import argparse
import sys

from sora_det.cli import train
from sora_det.cli.main import execute

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    train.add_arguments(parser)
    parser.set_defaults(run=train.run, verbose=True)
    sys.exit(execute(parser))
