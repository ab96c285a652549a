"""Where this package's libnccl.so.2 is. `python -m elastic_buffer.nccl` prints its path."""

from pathlib import Path


def library_path() -> Path:
    """The file to put in `LD_PRELOAD`. `nccl.h` is beside it."""
    path = Path(__file__).resolve().parent / "lib" / "libnccl.so"
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing: build the package with pip, which adds it")
    return path


if __name__ == "__main__":
    print(library_path())
