"""Reads an app's folder. Only its code and content are taken, and nothing from outside it."""

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from homebody import inputs
from homebody.author.manifest import read_manifest
from homebody.core import bundle
from homebody.core.errors import InputError
from homebody.core.manifest import Manifest

_NOT_SHIPPED = ("test_*.py", "*_test.py", "tests.py", "conftest.py")


def read_app(folder: str | Path) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest, and the files of the bundle by name."""
    folder = Path(folder)
    for name in "app.toml", "app.py":
        if not (folder / name).is_file():
            raise InputError(
                f"{folder} has no {name}. Name an app's folder, or make one with `homebody new`."
            )
    try:
        toml = inputs.read(_inside(folder / "app.toml", folder), inputs.WRITTEN)
        files = {name: path.read_bytes() for name, path in _listing(folder).items()}
    except OSError as error:
        raise InputError(
            f"Can't read {error.filename or folder}: {error.strerror}. Fix or remove it."
        ) from None
    return read_manifest(folder, toml, files), files


def _listing(folder: Path) -> dict[str, Path]:
    """Limits are checked here, before any file is read."""
    tops = [path for path in _entries(folder) if _is_shipped(path.name)]
    found, size = {}, 0
    for path in (file for top in tops for file in _walk(top, folder, ())):
        name = path.relative_to(folder).as_posix()
        try:
            found[msgspec.convert(name, bundle.FileName)] = path
            name.encode()
        except (msgspec.ValidationError, UnicodeError):
            raise InputError(
                f"{str(path)!r} can't be in a bundle. Rename it: a name has up to 255 characters "
                "of UTF-8, and no colon, backslash or control character."
            ) from None
        if len(found) > bundle.MAX_FILES:
            raise InputError(f"{folder} has over {bundle.MAX_FILES:,} files. Merge some.")
        if (size := size + path.stat().st_size) > bundle.MAX_UNPACKED:
            most = bundle.MAX_UNPACKED >> 20
            raise InputError(f"With {path}, the app is over {most} MiB. Use less content.")
    return found


def _is_shipped(name: str) -> bool:
    is_test = any(fnmatchcase(name, pattern) for pattern in _NOT_SHIPPED)
    return name == "content" or (name.endswith(".py") and not is_test)


def _walk(path: Path, folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    real = _inside(path, folder)
    if real.is_dir() and (above or path.name == "content"):
        if real in above or real == folder.resolve():
            raise InputError(f"{path} links to a folder that holds it. Remove the link.")
        for child in _entries(path):
            yield from _walk(child, folder, (*above, real))
    elif real.is_file() and (above or path.name != "content"):
        yield path
    else:
        kind = "folder" if not above and path.name == "content" else "plain file"
        raise InputError(f"{path} is not a {kind}. Move it out of the app.")


def _entries(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.name[0] != "." and p.name != "__pycache__")


def _inside(path: Path, folder: Path) -> Path:
    """A bundle is public, so a link must not pull in a file that the author can't see here."""
    real = Path(os.path.realpath(path, strict=True))
    if not real.is_relative_to(folder.resolve()):
        raise InputError(f"{path} links outside {folder}. Copy the file in, if it is public.")
    return real
