"""torchrun, with its arguments. When the processes fail or are stopped, it gives one message for all."""

import logging
import os
import signal
import sys
import tempfile
from pathlib import Path

from torch.distributed import DistError, run
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from sora_det.cli.main import ENDINGS, LOST_PROCESS, MISTAKE, STOPPED

AGAIN = "Start again; training goes on with --resume."


def cause(statuses: dict[int, int], messages: dict[int, str]) -> tuple[int, str]:
    """The exit status and the message. Once one process has ended, the others lose contact or are stopped."""
    remoteness = {MISTAKE: 0, LOST_PROCESS: 2, STOPPED: 3, -signal.SIGTERM: 4}
    rank = min(sorted(statuses), key=lambda rank: remoteness.get(statuses[rank], 1))
    if (status := statuses[rank]) > 0:
        return status, messages.get(rank) or f"error: process {rank} failed; its output is above."
    hint = ", as happens when a machine runs out of memory: if so, lower --batch" if status == -9 else ""
    return 128 - status, f"error: process {rank} was killed by {signal.Signals(-status).name}{hint}. {AGAIN}"


def launch(folder: Path) -> tuple[int, str]:
    def messages() -> dict[int, str]:
        return {int(path.name): path.read_text(errors="replace") for path in folder.iterdir()}

    os.environ[ENDINGS] = str(folder)
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    try:
        run.run(run.parse_args(sys.argv[1:]))
    except ChildFailedError as error:
        return cause({rank: failure.exitcode for rank, failure in error.failures.items()}, messages())
    except (SignalException, KeyboardInterrupt):
        stopped = (message for message in messages().values() if message.startswith("Stopped"))
        return STOPPED, next(stopped, "Stopped.")
    except DistError as error:
        reason = str(error).partition("\n")[0]
        return MISTAKE, f"error: the processes cannot meet ({reason}). Give each run its own PORT; check MASTER_ADDR."
    return 0, ""


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as endings:
        status, message = launch(Path(endings))
    if message:
        print(message, file=sys.stderr)
    sys.exit(status)
