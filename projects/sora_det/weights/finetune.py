"""Starting from trained weights, on the same classes or others."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from sora_det.common.names import normalise_name
from sora_det.models.detectors.network import Network
from sora_det.weights.angles import fit_angle_outputs
from sora_det.weights.bands import widen_stems
from sora_det.weights.files import Weights, check_fit
from sora_det.weights.spec import RGB

logger = logging.getLogger("sora_det")


def adopt_weights(network: Network, classes: Sequence[str], source: Weights, bands: Sequence[str] = RGB) -> None:
    """Load `source` into `network`. The stem, angle outputs and class layers may differ; what both know is kept."""
    fresh = network.state_dict()
    state = widen_stems(fit_angle_outputs(source.state, fresh), fresh, source.spec.preprocessing.bands, bands)
    if tuple(classes) != source.spec.classes:
        known = {normalise_name(name): index for index, name in enumerate(source.spec.classes)}
        shared = {new: known[normalise_name(name)] for new, name in enumerate(classes) if normalise_name(name) in known}
        layers = tuple(f"{name}." for name in network.class_layers(state))
        outputs = tuple(f"{name}." for name in network.class_layers(fresh))
        for name in (name for name in fresh if name.startswith(layers) and name in state):
            old, state[name] = state[name], fresh[name].clone()
            if layers == outputs and (len(state[name]), len(old)) == (len(classes), len(source.spec.classes)):
                state[name][list(shared)] = old[list(shared.values())].to(state[name])
            elif layers != outputs or len(old) != len(source.spec.classes):
                shared = {}
        kept = f", except for {', '.join(classes[index] for index in shared)}" if shared else ""
        logger.info("%s knows other classes, so its class layers start afresh%s.", source.path, kept)
    check_fit(source.path, state, fresh)
    network.load_state_dict(state)
