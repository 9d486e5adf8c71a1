import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_is_pure_python_and_holds_every_file_of_the_package(tmp_path):
    source = tmp_path / "source"
    for name in ("projects", "configs"):
        shutil.copytree(
            ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", "*-info")
        )
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = f"from setuptools.build_meta import build_wheel; build_wheel({str(tmp_path)!r})"
    package = source / "projects"
    expected = {path.relative_to(package).as_posix() for path in package.rglob("*") if path.is_file()}
    expected |= {f"sora_det/{path.relative_to(source).as_posix()}" for path in (source / "configs").rglob("*.py")}
    expected = {name.replace("sora_det/compat/mmcv_ext/", "mmcv/") for name in expected}
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)

    [wheel] = tmp_path.glob("*-py3-none-any.whl")
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert names == expected
    assert {"mmcv/_ext.py", "sora_det/weights/sora_det_visdrone.safetensors"} < names
