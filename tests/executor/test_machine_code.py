"""A driver that is older than the CUDA toolkit refuses PTX, so the kernels need machine code."""

import re
import struct

import pytest

FAT_BINARY = struct.pack("<IHH", 0xBA55ED50, 1, 16)
PTX, MACHINE_CODE = 1, 2


def fat_binaries(program):
    """For each file of kernels in the program, its set of (kind of code, architecture)."""
    for found in re.finditer(re.escape(FAT_BINARY), program):
        (size,) = struct.unpack_from("<Q", program, found.end())
        at = found.end() + 8
        end, entries = at + size, set()
        while at < end:
            kind, header, body, architecture = struct.unpack_from("<H2xIQ12xI", program, at)
            entries.add((kind, architecture))
            at += header + body
        yield entries


def test_every_family_of_gpus_since_turing_has_machine_code(bin_dir):
    cache = bin_dir.parent / "CMakeCache.txt"
    if cache.exists() and "\nCMAKE_CUDA_ARCHITECTURES:" in cache.read_text():
        pytest.skip("this build chose its own CMAKE_CUDA_ARCHITECTURES")
    files = list(fat_binaries((bin_dir / "trainer").read_bytes()))
    if not files:
        pytest.skip("this build has no CUDA")
    for entries in files:
        assert entries >= {(PTX, 75), (MACHINE_CODE, 75), (MACHINE_CODE, 80), (MACHINE_CODE, 90)}
