"""Run folders with made-up scores, laid out as training, testing and scoring leave them."""

import json

OBJECTS = {"car": 30, "van": 5, "bus": 0}


def write_run(folder, name="run", ap=20.0, *, objects=OBJECTS, history=None, extra=None, **facts):
    """AP50 is twice `ap`, and the `ultralytics` scores are 1 higher. Class n scores n less than the mean."""

    def scores(protocol, cap, ap, **more):
        per_class = {
            name: {"objects": count, "AP": ap - n if count else None, "AP50": 2 * ap - n if count else None}
            for n, (name, count) in enumerate(objects.items())
        }
        summary = {"AP": ap, "AP50": 2 * ap, "AP75": ap / 2, **more}
        return {"protocol": protocol, "max_detections": cap, **summary, "per_class": per_class}

    record = {
        "format_version": 1,
        "name": name,
        "format": "visdrone",
        "split": "val",
        "images": 10,
        "scores": scores(facts.pop("protocol", "visdrone"), facts.pop("cap", 500), ap),
        "ultralytics": scores("ultralytics", 300, ap + 1, P=50.0, R=40.0),
        "extra": {"size": 640, "params_fused": 7e6, "latency_ms": 12.5, "device": "cpu"} if extra is None else extra,
        **facts,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "scores.json").write_text(json.dumps(record))
    if history:
        (folder / "history.json").write_text(json.dumps(history))
    return folder
