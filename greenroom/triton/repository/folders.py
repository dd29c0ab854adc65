"""Finds a repository's models, versions and files. Everything here reads the disk."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath

from greenroom_actors.core.errors import ConfigError, NotLoaded

CONFIG_FILE = "config.pbtxt"
FILE_NAMES = {"onnxruntime": "model.onnx", "pytorch": "model.pt", "python": "model.py"}

_LEFT_BY_TOOLS = ("__pycache__", "__MACOSX", "lost+found")
_VERSION = re.compile(r"[1-9][0-9]{0,17}")


def checked_root(path: str | os.PathLike[str]) -> Path:
    root = Path(path).expanduser().absolute()
    layout = "A repository holds a folder for each model, such as resnet/1/model.onnx."
    if not os.path.isdir(root):
        problem = "is not a folder" if os.path.exists(root) else "does not exist"
        raise ConfigError(f"{root} {problem}. {layout}")
    if os.path.exists(root / CONFIG_FILE) and not any(
        os.path.exists(root / name / CONFIG_FILE) or os.path.isdir(root / name / "1")
        for name in model_names(root)
        if not _VERSION.fullmatch(name)
    ):
        raise ConfigError(f"{root} is one model's folder; give the folder above it. {layout}")
    return root


def model_names(root: Path) -> list[str]:
    return [name for name in _folders(root) if not (name[0] == "." or name in _LEFT_BY_TOOLS)]


def model_folder(root: Path, name: str) -> Path:
    """A name is looked up among the folders, and never read as a path, so it cannot leave them."""
    if name not in model_names(root):
        raise NotLoaded(f"The repository has no model named {name!r}.")
    return root / name


def version_numbers(folder: Path) -> list[int]:
    return sorted(int(name) for name in _folders(folder) if _VERSION.fullmatch(name))


def no_version(folder: Path) -> ConfigError:
    return ConfigError(
        f"{folder} has no version folder; it holds {listing(folder)}. Put the model's file in a "
        "folder named 1 (or any number above 0, with no leading zero)."
    )


def find_config(folder: Path) -> Path | None:
    """Raises ConfigError for a near miss, since serving without it would change the batching."""
    names = _entries(folder)
    if CONFIG_FILE in names:
        return folder / CONFIG_FILE
    near = r"config\.(pbtxt(\.txt)?|pbtx|pbtext|pb\.txt|txtpb)"
    for name in names:
        if re.fullmatch(near, name.strip(), re.IGNORECASE):
            raise ConfigError(f"{folder / name} is not read. Rename it to {CONFIG_FILE}.")
    return None


def file_inside(folder: Path, name: str) -> Path:
    for path in PurePosixPath(name), PureWindowsPath(name):
        if path.anchor or ".." in path.parts or "\0" in name:
            raise ConfigError(
                f"{folder.parent / CONFIG_FILE}: default_model_filename {name!r} must name a file "
                "inside the version folder."
            )
    return folder / name


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Each key is "file:" and a path inside the folder, as Triton's load call has them."""
    for key, data in files.items():
        path = PurePosixPath(key.removeprefix("file:").lstrip("/"))
        if not key.startswith("file:") or ".." in path.parts:
            raise ConfigError(f"{key!r} must be 'file:' and a path, such as 'file:1/model.onnx'.")
        try:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)
        except (OSError, ValueError) as error:
            raise ConfigError(f"{key!r} cannot be written: {error}") from None


def listing(folder: Path) -> str:
    names = _entries(folder)
    return (", ".join(map(repr, names[:8])) + (", ..." if names[8:] else "")) or "nothing"


def _folders(folder: Path) -> list[str]:
    return [name for name in _entries(folder) if os.path.isdir(folder / name)]


def _entries(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError as error:
        raise ConfigError(f"{folder} cannot be read ({error.strerror}).") from error
