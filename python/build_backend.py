"""Builds the package with maturin, after putting libnccl.so into it.

maturin builds one crate, and that library is a second.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    get_requires_for_build_editable,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = Mapping[str, Any] | None
os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def add_nccl(settings: Settings) -> None:
    """Builds the library with the profile and for the target that maturin is given."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--profile", default="release")
    parser.add_argument("--target")
    given, _ = parser.parse_known_args(maturin.get_maturin_pep517_args(settings))
    # With both crates their dependencies get the features that maturin's build will ask for, and so
    # nvcc runs only once.
    command = ["cargo", "build", "--locked", "-pelastic-buffer-nccl", "-pelastic-buffer-python"]
    command += [f"--{name}={value}" for name, value in vars(given).items() if value]
    command += ["--message-format=json-render-diagnostics"]
    python = {"PYO3_PYTHON": sys.executable, "PYO3_BUILD_EXTENSION_MODULE": "1"}
    output = subprocess.check_output(command, env={**python, **os.environ})
    files = (file for line in output.splitlines() for file in json.loads(line).get("filenames", []))
    built = next(file for file in files if file.endswith("/libnccl.so"))
    folder = Path("elastic_buffer", "lib")
    folder.mkdir(exist_ok=True)
    # A program may be running on the old file.
    (folder / "libnccl.so").unlink(missing_ok=True)
    shutil.copy(built, folder)
    shutil.copy("../nccl/include/nccl.h", folder)


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    add_nccl(config_settings)
    return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    add_nccl(config_settings)
    return str(maturin.build_editable(wheel_directory, config_settings, metadata_directory))
