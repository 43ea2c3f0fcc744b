"""Compressed files, by their endings."""

import bz2
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath
from typing import IO, cast

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Large dumps are packed with `zstd --long=31`, which readers refuse by default. pyarrow's cannot be told to accept it.
_open_zstd = partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})

OPENERS: dict[str, Callable[[IO[bytes]], object]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}
ERRORS = (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError, lzma.LZMAError)


def decompressed(name: str, file: IO[bytes]) -> IO[bytes]:
    opener = OPENERS.get(PurePosixPath(name).suffix.lower())
    return cast(IO[bytes], opener(file)) if opener else file
