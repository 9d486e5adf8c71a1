"""What pyproject.toml cannot say: three folders become one package and one module inside mmcv.

In an editable install, mmengine finds `sora_det.configs` through the link projects/sora_det/configs.
"""

from setuptools import find_namespace_packages, setup

setup(
    packages=[
        *find_namespace_packages(
            "projects", exclude=["*.egg-info", "*.__pycache__", "*.mmcv_ext", "sora_det.configs*"]
        ),
        "sora_det.configs",
        *(f"sora_det.configs.{name}" for name in find_namespace_packages("configs", exclude=["*__pycache__"])),
    ],
    py_modules=["mmcv._ext"],
    package_dir={
        "sora_det": "projects/sora_det",
        "sora_det.configs": "configs",
        "mmcv": "projects/sora_det/compat/mmcv_ext",
    },
    package_data={"": ["*.safetensors", "*.typed", "*.html", "*.css", "*.js", "*.json", "*.md"]},
)
