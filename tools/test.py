"""Test a detector through the Runner, with MMDetection's usual arguments."""

import argparse
import sys

from sora_det.cli import runner_test
from sora_det.cli.main import execute

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    runner_test.add_arguments(parser)
    parser.set_defaults(run=runner_test.run)
    sys.exit(execute(parser))
