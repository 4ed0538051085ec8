"""Lays out the zygote's memory so that copying it, and then using the copy, is cheap.

A guest's start is mostly page faults: it gets its own copy of every page that it writes to.
"""

import ctypes
import gc
from contextlib import suppress

from vllm_aici.sandbox.linux import syscalls

_MADV_COLLAPSE = 25
_HUGE_PAGE = 2 << 20
# CPython keeps small objects in pools, each for one size.
_POOL_BYTES = 1 << 14
_SMALL_SIZES = range(16, 513, 16)
_MALLOC_SIZES = (1 << 16, 1 << 14, 1 << 12, *range(1032, 8, -16))
_MAX_HOLES = 50_000  # of one size; a bound for allocators that work otherwise


def settle() -> None:
    """Call it last, before the first fork."""
    gc.collect()
    gc.freeze()  # a collection in a guest would write to, and so copy, every page
    with suppress(AttributeError):  # not glibc
        _fill_malloc_holes()
    _fill_object_pools()
    _use_huge_pages()


def _fill_malloc_holes() -> None:
    """Use up the gaps between old allocations, so that new ones lie together on few pages."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_size_t
    libc.malloc_trim(0)
    end = libc.sbrk(0) - _MALLOC_SIZES[0]
    for size in _MALLOC_SIZES:
        for _ in range(_MAX_HOLES):
            if libc.malloc(size) >= end:
                break


def _fill_object_pools() -> None:
    """The same for Python's objects. An empty pool is begun only once no other has room."""
    allocate = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(
        ("PyObject_Malloc", ctypes.pythonapi)
    )
    for size in _SMALL_SIZES:
        pool, taken = 0, 0
        for _ in range(_MAX_HOLES):
            last, pool = pool, allocate(size) // _POOL_BYTES
            taken = taken + size if pool == last else 0
            if taken > 0.9 * _POOL_BYTES:
                break


def _use_huge_pages() -> None:
    """Back our anonymous memory with huge pages, where the kernel (6.1 or later) has some.

    A fork and an exit take time by the page table entry. A write still copies one small page.
    """
    with open("/proc/self/maps") as maps:
        mappings = [line.split() for line in maps]
    for span, mode, _, _, _, *name in mappings:
        if mode == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in span.split("-"))
            for page in range(start + -start % _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE):
                with suppress(OSError):
                    syscalls.syscall("madvise", page, _HUGE_PAGE, _MADV_COLLAPSE)
