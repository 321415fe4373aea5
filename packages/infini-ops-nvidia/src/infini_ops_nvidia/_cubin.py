"""Counts a kernel's parameters in its cubin.

The driver gives the count only by refusing an index, which `compute-sanitizer` reports as an error.
"""

from __future__ import annotations

import struct

_SIZED_FORMAT = 4  # The record's last field is the length of a value that follows.
_PARAMETER_ATTRIBUTES = (0x17, 0x45)  # `EIATTR_KPARAM_INFO` and its `_V2`, in `cuobjdump -elf`.


def _section(elf: bytes, name: str) -> bytes:
    table, entry_bytes, count, names_index = struct.unpack_from("<Q10xHHH", elf, 0x28)
    sections = [struct.unpack_from("<I20xQQ", elf, table + i * entry_bytes) for i in range(count)]
    names = sections[names_index][1]
    for name_offset, start, size in sections:
        if elf.startswith(f"{name}\0".encode(), names + name_offset):
            return elf[start : start + size]
    return b""


def parameter_count(cubin: bytes, kernel: str) -> int:
    """0 if the file does not say."""
    count = offset = 0
    try:
        records = _section(cubin, f".nv.info.{kernel}")
        while offset < len(records):
            kind, attribute, size = struct.unpack_from("<BBH", records, offset)
            count += attribute in _PARAMETER_ATTRIBUTES
            offset += 4 + (size if kind == _SIZED_FORMAT else 0)
    except (IndexError, OverflowError, struct.error):
        return 0
    return count
