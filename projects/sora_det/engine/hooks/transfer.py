"""Weight transfer at the start of a run."""

from __future__ import annotations

import json
import logging
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner

from sora_det.common.errors import UserError
from sora_det.common.files import write_file
from sora_det.engine.parallel import unwrap
from sora_det.weights.files import load_weights
from sora_det.weights.transfer import transfer_weights

TRANSFER_RECORD = "transfer.json"

logger = logging.getLogger("sora_det")


class TransferHook(Hook):
    """Copies the blocks that `source` shares with the model, and lists them in the run's folder. A resume skips it."""

    priority = "HIGH"  # before the weights' average is first copied

    def __init__(self, source: str) -> None:
        self.source = source

    def before_train(self, runner: Runner) -> None:
        if runner.iter:
            return
        model = unwrap(runner.model)
        done = transfer_weights(model.network, self.source, model.spec.classes)
        if any(name.startswith("backbone") for name in done.copied):
            with suppress(UserError):  # another project's file does not say how its input was standardised
                model.adopt_normalisation(load_weights(self.source).spec)
        if is_main_process():
            record = Path(runner.work_dir, TRANSFER_RECORD)
            write_file(record, json.dumps(asdict(done), indent=1))
            logger.info("%s %s lists them, and why the rest start afresh.", done, record)
