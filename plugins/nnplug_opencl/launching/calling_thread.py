"""Calling a function that PoCL has compiled, from the thread that wants its result."""

import ctypes
import mmap
import os
import weakref

_STACK_BYTES = 8 << 20
"""As much as PoCL's own threads have. The caller's may be far smaller."""

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, ctypes.c_uint, ctypes.c_void_p)


class NativeWorker:
    """The `entry` of `run_steps.cl`, with a stack. Other Python threads go on during a call."""

    def __init__(self, address: int) -> None:
        self._function = _SIGNATURE(address)
        # From the heap, it would leave huge pages behind that only its top had touched.
        self._stack = mmap.mmap(-1, _STACK_BYTES, mmap.MAP_PRIVATE)
        self._top = ctypes.addressof(ctypes.c_char.from_buffer(self._stack)) + _STACK_BYTES

        # PoCL closes the libraries that it has not launched lately, so hold this one open.
        loader, found = ctypes.CDLL(None), (ctypes.c_char_p * 4)()  # A Dl_info: the path is first.
        loader.dladdr(ctypes.c_void_p(address), found)
        loader.dlopen.restype = ctypes.c_void_p
        library = ctypes.c_void_p(loader.dlopen(found[0], os.RTLD_NOW | os.RTLD_NOLOAD))
        weakref.finalize(self, loader.dlclose, library).atexit = False

    def __call__(self, steps: bytes) -> bool:
        """Work on a packed `Range` until all of it is done, or return False if it needs a crew."""
        return bool(self._function(steps, 0, self._top))
