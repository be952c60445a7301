"""Brings a text file, however it was compressed, encoded and ended, into one form."""

import bz2
import codecs
import gzip
import io
import lzma
import unicodedata
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_ENCODING_OF_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# A number as programs write it, with the spellings of infinity and NaN left out.
NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"


def read_text(path: Path) -> bytes:
    """Returns the file as UTF-8 with no byte-order mark, each line ended by a line feed."""
    text = _as_utf8(_decompressed(path), path)
    if b"\r" in text:
        # Python's csv module on Windows doubles the carriage return.
        text = text.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\0" in text:
        raise fault(
            path,
            line_at(text, text.index(b"\0")),
            "this is binary data. jgs reads edge lists and Matrix Market as text, and .npz files; "
            "unpack an archive, and export a spreadsheet as CSV.",
        )
    text = text.removesuffix(b"\x1a")  # the end-of-file mark of DOS
    return text if text.endswith(b"\n") else text + b"\n"


def line_at(text: bytes, offset: int) -> int:
    """Returns the number, from 1, of the line that holds a byte."""
    return text.count(b"\n", 0, offset) + 1


def fault(path: Path, line: int, cause: str) -> ValueError:
    """Returns the error for a fault at one line of a file."""
    return ValueError(f"{path}, line {line}: {cause}")


def as_weights(values: np.ndarray) -> np.ndarray:
    """Returns float32 weights, infinite where a value is too large; callers refuse those."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def _decompressed(path: Path) -> bytes:
    data = path.read_bytes()
    for magic, decompressor in _DECOMPRESSORS.items():
        if not data.startswith(magic):
            continue
        pieces = []
        try:
            with decompressor(io.BytesIO(data)) as file:
                while piece := file.read1():
                    pieces.append(piece)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            line = sum(piece.count(b"\n") for piece in pieces) + 1
            cause = f"the compressed file is truncated or damaged ({error}). Copy or download it again."
            raise fault(path, line, cause) from error
        return b"".join(pieces)
    return data


def _as_utf8(data: bytes, path: Path) -> bytes:
    if data.isascii():
        return data
    encoding = next((name for mark, name in _ENCODING_OF_MARK.items() if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8" or error.reason == "unexpected end of data":
            line = data[: error.start].decode(encoding).count("\n") + 1
            raise fault(path, line, f"the {encoding} text is truncated or damaged. Save it again.") from error
        # Any one-byte encoding keeps different names different, so a wrong guess keeps the graph.
        data = data.removeprefix(codecs.BOM_UTF8)
        try:
            text = data.decode("cp1252")
        except UnicodeDecodeError:
            text = data.decode("latin-1")
    # Joined files have byte-order marks inside; word processors bring the other two.
    text = text.replace("\ufeff", "").replace("\u00a0", " ").replace("\u2212", "-")
    return unicodedata.normalize("NFC", text).encode()
