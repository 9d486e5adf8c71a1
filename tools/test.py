"""Test a detector through the Runner, with MMDetection's usual arguments."""

import argparse
import sys

from sora_det.cli import test
from sora_det.cli.main import execute

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    test.add_runner_arguments(parser)
    parser.set_defaults(run=test.run_with_runner)
    sys.exit(execute(parser))
