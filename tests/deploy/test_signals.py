import subprocess
import sys

PROGRAM = """
import gc, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
from sora_det import Detector

older, newer = (Detector(sys.argv[1], runtime="openvino") for _ in range(2))
del older
gc.collect()
del newer
gc.collect()
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    print("stopped")
"""


def test_ctrl_c_works_after_two_openvino_detectors_are_freed_oldest_first(exports):
    done = subprocess.run([sys.executable, "-c", PROGRAM, exports["openvino"]], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "stopped\n")
