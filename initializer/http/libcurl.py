"""The few functions of libcurl's C interface that a download needs.

pycurl supplies the library, its constants and its initialisation. Its own handles are not used,
because they take the interpreter lock for every 16 KiB and for every header line. Here libcurl
writes into memory by itself, with no callback.
"""

import contextlib
import ctypes
import functools
import mmap
import weakref
from collections.abc import Iterable, Iterator
from ctypes import (
    POINTER,
    byref,
    c_char,
    c_char_p,
    c_int,
    c_int64,
    c_long,
    c_size_t,
    c_uint,
    c_uint64,
    c_ulong,
    c_void_p,
)
from typing import Any

import pycurl

from initializer.core.errors import BadConfig

# Options and a result that pycurl does not name, by their numbers in curl.h.
_ERRORBUFFER, _SSL_CTX_FUNCTION, _SSL_CTX_DATA, _SUPPRESS_CONNECT_HEADERS = 10010, 20108, 10109, 265
REQUEST_TARGET, E_PROXY = 10266, 97
_ERROR_SIZE = 256
# libcurl accepts 300 KiB of headers. A body is taken long before its spool is full.
_HEAD_CAPACITY, _BODY_CAPACITY = 2**19, 4 * 2**20
_X509_V_FLAG_PARTIAL_CHAIN = 0x80000
_SSL_OP_IGNORE_UNEXPECTED_EOF = 1 << 7

# Symbols are looked up through pycurl's extension module, so they are those of the libraries that it links.
_EXTENSION: str = pycurl.version_info.__self__.__file__  # type: ignore[attr-defined]
_unlocking, _locked = ctypes.CDLL(_EXTENSION), ctypes.PyDLL(_EXTENSION)


@functools.cache
def _function(name: str, result: Any, *arguments: Any, slow: bool = False) -> Any:
    """Only a slow function gives up the interpreter lock, as getting it back costs more than a quick one."""
    function = (_unlocking if slow else _locked)[name]
    function.restype = result
    if arguments:
        function.argtypes = arguments
    return function


class _Message(ctypes.Structure):
    _fields_ = (("kind", c_int), ("easy", c_void_p), ("result", c_int))


_easy_init = _function("curl_easy_init", c_void_p)
_easy_setopt = _function("curl_easy_setopt", c_int, c_void_p, c_int)
_easy_getinfo = _function("curl_easy_getinfo", c_int, c_void_p, c_int)
_easy_cleanup = _function("curl_easy_cleanup", None, c_void_p)
_multi_init = _function("curl_multi_init", c_void_p)
_multi_add = _function("curl_multi_add_handle", c_int, c_void_p, c_void_p)
_multi_remove = _function("curl_multi_remove_handle", c_int, c_void_p, c_void_p)
_multi_poll = _function("curl_multi_poll", c_int, c_void_p, c_void_p, c_uint, c_int, c_void_p, slow=True)
_multi_info_read = _function("curl_multi_info_read", POINTER(_Message), c_void_p, POINTER(c_int))
_multi_cleanup = _function("curl_multi_cleanup", c_int, c_void_p, slow=True)
_slist_append = _function("curl_slist_append", c_void_p, c_void_p, c_char_p)
_slist_free = _function("curl_slist_free_all", None, c_void_p)
_fmemopen = _function("fmemopen", c_void_p, c_void_p, c_size_t, c_char_p)
_setbuf = _function("setbuf", None, c_void_p, c_void_p)
_rewind = _function("rewind", None, c_void_p)
_fclose = _function("fclose", c_int, c_void_p)
# These run for each burst. They are given C values, which saves converting arguments.
_multi_perform = _function("curl_multi_perform", c_int, slow=True)
_ftell = _function("ftell", c_long)

# For C code that drives a handle.
PERFORM, POLL = (ctypes.cast(function, c_void_p) for function in (_multi_perform, _multi_poll))


class Spool:
    """A C stream over our own memory, which libcurl fills and Python empties.

    Writing past the end fails the transfer. The stream may put a zero after the last byte written.
    """

    def __init__(self, memory: memoryview) -> None:
        self._view = memory
        self._address = ctypes.addressof(c_char.from_buffer(memory))
        self.file = c_void_p(_allocated(_fmemopen(self._address, len(memory), b"w")))
        _setbuf(self.file, None)
        # Where the waiting bytes begin, and how many they are. Whoever runs libcurl updates these.
        self.start = self.waiting = 0

    def count(self) -> int:
        self.waiting = int(_ftell(self.file)) - self.start
        return self.waiting

    def peek(self) -> memoryview:
        """All that waits, without a copy. Running libcurl again may overwrite it."""
        return self._view[self.start : self.start + self.waiting]

    def take(self) -> memoryview:
        """Like `peek`, and nothing waits afterwards."""
        start, self.start, self.waiting = self.start, self.start + self.waiting, 0
        return self._view[start : self.start]

    def take_into(self, target: memoryview) -> int:
        if count := min(self.waiting, len(target)):
            # Unlike a slice assignment, this copies without the interpreter lock.
            ctypes.memmove(byref(c_char.from_buffer(target)), self._address + self.start, count)
            self.start += count
            self.waiting -= count
        return count

    def clear(self) -> None:
        _rewind(self.file)
        self.start = self.waiting = 0

    def close(self) -> None:
        _fclose(self.file)


def _sparse_memory(capacity: int) -> mmap.mmap:
    """Only the pages that are written take up memory."""
    memory = mmap.mmap(-1, capacity, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return memory


class Handle:
    """An easy handle in a multi handle of its own, so that the reader sets the pace. Not thread-safe."""

    def __init__(self) -> None:
        self.multi, self._easy = c_void_p(_allocated(_multi_init())), c_void_p(_allocated(_easy_init()))
        self._body_memory = _sparse_memory(_BODY_CAPACITY)
        self.head = Spool(memoryview(_sparse_memory(_HEAD_CAPACITY)))
        self.body = Spool(memoryview(self._body_memory))
        # libcurl copies strings, but not lists.
        self._lists: dict[int, int | None] = {}
        self._error = ctypes.create_string_buffer(_ERROR_SIZE)
        self._count = c_int()
        self._count_at = byref(self._count)
        self._release = weakref.finalize(
            self, _release, self.multi, self._easy, (self.head, self.body), self._lists, self._error
        )
        self._release.atexit = False
        self._set(_ERRORBUFFER, self._error)
        self.set(_SUPPRESS_CONNECT_HEADERS, 1)
        self._set(pycurl.WRITEHEADER, self.head.file)
        self._set(pycurl.WRITEDATA, self.body.file)

    def set(self, option: int, value: int | bytes | None) -> None:
        self._set(option, c_long(value) if isinstance(value, int) else c_char_p(value))

    def set_list(self, option: int, lines: Iterable[bytes]) -> None:
        _slist_free(self._lists.pop(option, None))
        for line in lines:
            self._lists[option] = _allocated(_slist_append(self._lists.get(option), line))
        self._set(option, c_void_p(self._lists.get(option)))

    def trust(self, bundle: str) -> None:
        """Verify servers and proxies against this PEM file alone.

        libcurl would parse it for each handle, at 1 MiB and 15 ms apiece, so OpenSSL's parsed copy is shared.
        """
        shared = " OpenSSL/3" in pycurl.version
        for file, directory in ((pycurl.CAINFO, pycurl.CAPATH), (pycurl.PROXY_CAINFO, pycurl.PROXY_CAPATH)):
            self.set(file, None if shared else bundle.encode())
            # With no directory either, libcurl would load the default bundle.
            self.set(directory, b"/dev/null")
        if shared:
            self._set(_SSL_CTX_FUNCTION, _use_store)
            self._set(_SSL_CTX_DATA, c_void_p(_store(bundle)))

    def _set(self, option: int, value: object) -> None:
        if code := _easy_setopt(self._easy, option, value):
            raise BadConfig(f"libcurl refuses option {option} (error {code})", "check the URI and the proxy.")

    def number(self, info: int) -> int:
        """One of libcurl's figures of type long."""
        value = c_long()
        _easy_getinfo(self._easy, info, byref(value))
        return value.value

    @property
    def body_length(self) -> int:
        """libcurl writes no more than this for the current reply. It is -1 if the reply states no length."""
        value = c_int64(-1)
        _easy_getinfo(self._easy, pycurl.CONTENT_LENGTH_DOWNLOAD_T, byref(value))
        return value.value

    @property
    def error(self) -> str:
        return self._error.value.decode(errors="replace").strip()

    def start(self) -> None:
        self.head.clear()
        self.body.clear()
        _multi_add(self.multi, self._easy)

    def perform(self) -> bool:
        """Do what can be done without waiting, up to one burst. Say whether the transfer goes on."""
        return not _multi_perform(self.multi, self._count_at) and self._count.value > 0

    def advance(self) -> int | None:
        """Like `perform`, but return the transfer's result code once it has ended."""
        if self.perform():
            return None
        message = _multi_info_read(self.multi, self._count)
        result: int = message.contents.result if message else pycurl.E_OUT_OF_MEMORY
        _multi_remove(self.multi, self._easy)
        return result

    @contextlib.contextmanager
    def body_in(self, memory: memoryview) -> Iterator[None]:
        """For a while, have the body written to the caller's memory."""
        own, self.body = self.body, Spool(memory)
        try:
            self._set(pycurl.WRITEDATA, self.body.file)
            yield
        finally:
            borrowed, self.body = self.body, own
            self._set(pycurl.WRITEDATA, own.file)
            borrowed.close()

    def shrink(self) -> None:
        """Give back the memory that a long body took."""
        self._body_memory.madvise(mmap.MADV_DONTNEED)

    def wait(self, milliseconds: int) -> None:
        _multi_poll(self.multi, None, 0, milliseconds, None)

    def close(self) -> None:
        """Nothing else may be called afterwards."""
        self._release()


def _release(
    multi: c_void_p, easy: c_void_p, spools: Iterable[Spool], lists: dict[int, int | None], _error: object
) -> None:
    """It is given the error buffer so that the buffer outlives the handle."""
    _multi_remove(multi, easy)
    _multi_cleanup(multi)
    _easy_cleanup(easy)
    for spool in spools:
        spool.close()
    for lines in lists.values():
        _slist_free(lines)


def _allocated(pointer: int | None) -> int:
    if not pointer:
        raise BadConfig(
            "libcurl has run out of memory or file descriptors",
            "raise the limit, or lower STORAGE_CONNECTIONS.",
        )
    return pointer


@functools.cache
def _store(bundle: str) -> int:
    store = _allocated(_function("X509_STORE_new", c_void_p)())
    if not _function("X509_STORE_load_file", c_int, c_void_p, c_char_p)(store, bundle.encode()):
        raise BadConfig(f"the CA bundle {bundle} cannot be loaded", "repair the image's CA certificates.")
    # As in libcurl's own store, an intermediate CA may be trusted without its root.
    _function("X509_STORE_set_flags", c_int, c_void_p, c_ulong)(store, _X509_V_FLAG_PARTIAL_CHAIN)
    return store


@ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)  # type: ignore[untyped-decorator]
def _use_store(_easy: int, context: int, store: int) -> int:
    _function("SSL_CTX_set1_cert_store", None, c_void_p, c_void_p)(context, store)
    # Many servers end a reply of no stated length without closing TLS first. Python's clients accept that.
    _function("SSL_CTX_set_options", c_uint64, c_void_p, c_uint64)(context, _SSL_OP_IGNORE_UNEXPECTED_EOF)
    return 0
