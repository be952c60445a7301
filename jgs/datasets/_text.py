"""Brings a text file, however it was compressed, encoded and ended, into one form."""

import io
import unicodedata
from pathlib import Path

from jgs.datasets._common import import_extra

# A few names are too little to tell one-byte encodings apart, so only the Western ones are offered.
# Any of them keeps different names different, so a file in another one still gives its graph.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252", "latin-1")
# A control character can be a delimiter, but chardet takes it for a sign of binary data.
_CONTROLS_TO_TABS = bytes.maketrans(bytes(range(1, 32)), b"\t" * 31)
# Joined files have byte-order marks inside, and word processors bring the other two characters.
_PLAIN_FORMS = {"\ufeff": "", "\xef\xbb\xbf": "", "\u00a0": " ", "\u2212": "-"}
_BINARY = "this is binary data. Unpack an archive, export a spreadsheet as CSV, and save arrays as .npz."
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
# What a file says about its format and its sizes stands within this many bytes of its start.
HEAD_BYTES = 1 << 16
# A number as programs write it, with the spellings of infinity and NaN left out.
NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"


def read_text(path: Path) -> bytes:
    """Returns the file as UTF-8 with no byte-order mark, each line ended by a line feed."""
    decoded = _decoded(_decompressed(path), path)
    for form, plain in _PLAIN_FORMS.items():
        decoded = decoded.replace(form, plain)
    text = unicodedata.normalize("NFC", decoded).encode()
    if b"\r" in text:
        # Python's csv module on Windows doubles the carriage return.
        text = text.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\0" in text:
        raise fault(path, line_at(text, text.index(b"\0")), _BINARY)
    text = text.removesuffix(b"\x1a")  # the end-of-file mark of DOS
    return text if text.endswith(b"\n") else text + b"\n"


def line_at(text: bytes, offset: int) -> int:
    """Returns the number, from 1, of the line that holds a byte."""
    return text.count(b"\n", 0, offset) + 1


def fault(path: Path, line: int, cause: str) -> ValueError:
    """Returns the error for a fault at one line of a file."""
    return ValueError(f"{path}, line {line}: {cause}")


def _decompressed(path: Path) -> bytes:
    xopen = import_extra("xopen", f"Reading {path.name}").xopen
    stored = io.BytesIO(path.read_bytes())  # Given no file name, xopen detects the format by content.
    try:
        with xopen(stored, "rb", threads=0) as file:
            return file.read()
    except Exception as error:  # each decompressor has error classes of its own
        cause = f"the compressed file is truncated or damaged ({error}). Copy or download it again."
        raise ValueError(f"{path}: {cause}") from error


def _decoded(data: bytes, path: Path) -> str:
    detect = import_extra("chardet", f"Reading {path.name}").detect
    # Without the added byte, chardet would take UTF-8 that is cut off within a character for Windows-1252.
    sample = data.translate(_CONTROLS_TO_TABS) + b" "
    encoding = detect(sample, max_bytes=max(len(data), 1), include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise fault(path, 1, _BINARY)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        cause = f"the {encoding.lower()} text is truncated or damaged. Copy it again, or save it as UTF-8."
        raise fault(path, line, cause) from error
