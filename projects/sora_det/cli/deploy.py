"""tools/deploy.py."""

from __future__ import annotations

import argparse

from sora_det.common.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Those of mmdeploy's own tools/deploy.py."""
    add = parser.add_argument
    add("deploy_cfg", metavar="DEPLOY_CFG", help="a file in configs/deploy, or its name")
    add("model_cfg", metavar="MODEL_CFG", help="a config file, or a name such as sora_det_visdrone")
    add("checkpoint", metavar="CHECKPOINT", help="a weights file or checkpoint")
    add("img", metavar="IMAGE", help="the image to trace with")
    add("--test-img", nargs="+", default=[], metavar="IMAGE", help="more images to check on; the last is drawn")
    add("--work-dir", default=".", metavar="D", help="for the converted model (default: here)")
    add("--device", default="cpu", help="cpu, or cuda:N for TensorRT (default: %(default)s)")
    add("--log-level", default="WARNING", choices=("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"), help="mmdeploy's")
    add("--show", action="store_true", help="show the drawings")
    add("--dump-info", action="store_true", help="also write the files that mmdeploy's SDK reads")
    add(
        "--calib-dataset-cfg",
        "--quant-image-dir",
        "--quant",
        dest="int8",
        nargs="?",
        const=True,
        help=argparse.SUPPRESS,
    )


def run(args: argparse.Namespace) -> None:
    if args.int8:
        raise UserError("INT8 is not made through mmdeploy. Use: sora-det export --int8 DATA")

    from sora_det.workflows.mmdeploy import convert

    files = convert(
        *(args.deploy_cfg, args.model_cfg, args.checkpoint, args.img),
        work_dir=args.work_dir,
        test_images=args.test_img,
        device=args.device,
        log_level=args.log_level,
        show=args.show,
        dump_info=args.dump_info,
    )
    print(f"Wrote {', '.join(map(str, files))}")
