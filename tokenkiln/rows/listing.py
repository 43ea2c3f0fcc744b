"""Which files a path means, and what kind each one is."""

import glob
import json
import re
from pathlib import Path, PurePosixPath

from tokenkiln.config.schema import Reading
from tokenkiln.rows import compression
from tokenkiln.util.errors import KilnError, nearest

_TYPES = {name: name for name in ("json", "jsonl", "csv", "tsv", "parquet", "arrow", "txt")}  # by a file's ending
_TYPES |= {"ndjson": "jsonl", "tab": "tsv", "pq": "parquet", "feather": "arrow", "text": "txt", "md": "txt"}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|notice|dataset_infos?)(\.|$)|~\$", re.IGNORECASE)


def uncompressed(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    return path.with_suffix("") if path.suffix.lower() in compression.OPENERS else path


def file_type(name: str, reading: Reading) -> str | None:
    return reading.file_type or _TYPES.get(uncompressed(name).suffix.lower()[1:])


def is_archive(name: str) -> bool:
    return name.lower().endswith(".zip")


def holds_rows(name: str, reading: Reading) -> bool:
    """For a file that nobody named: one in a folder or an archive."""
    path = PurePosixPath(name)
    hidden = any(part.startswith((".", "__MACOSX")) for part in path.parts)
    return bool(file_type(name, reading)) and not hidden and not _ABOUT_THE_DATA.match(path.name)


def list_files(path: Path, reading: Reading) -> tuple[Path, list[Path]]:
    """A folder, and the data files under it in reading order."""
    if (path / "dataset_dict.json").is_file():
        splits = json.loads((path / "dataset_dict.json").read_bytes())["splits"]
        split = reading.split or (splits[0] if len(splits) == 1 else "train")
        if split not in splits:
            raise KilnError(f'{path} has no split "{split}". Set split. {nearest(split, splits)}')
        return path, _saved_to_disk(path / split)
    if reading.split and path.exists():
        raise KilnError(f"split applies to Hub data sets and saved DatasetDicts, and {path.name} is neither.")
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        return path, _saved_to_disk(path)
    if path.is_file():
        folder, files = path.parent, [path]
    elif path.is_dir():
        folder, files = path, [file for file in _matching(path, "**/*") if holds_rows(file.name, reading)]
    else:
        folder = next(parent for parent in path.parents if parent.is_dir() or not glob.has_magic(str(parent)))
        files = _matching(folder, str(path.relative_to(folder)))
    for file in files:
        if uncompressed(file.name).suffix.lower() in (".tar", ".tgz"):
            raise KilnError(f"{file.name} is a tar archive, which is not read. Unpack it, and name its files.")
        if not (file_type(file.name, reading) or is_archive(file.name)):
            raise KilnError(
                f"{file.name} is of no known kind. Set file_type to one of {', '.join(sorted(set(_TYPES.values())))}."
            )
    return folder, files


def _saved_to_disk(folder: Path) -> list[Path]:
    return [folder / entry["filename"] for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]]


def _matching(folder: Path, pattern: str) -> list[Path]:
    names = sorted(glob.glob(pattern, root_dir=folder, recursive=True))
    return [folder / name for name in names if (folder / name).is_file()]
