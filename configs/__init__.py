"""The shipped configs, installed as `sora_det.configs`."""
