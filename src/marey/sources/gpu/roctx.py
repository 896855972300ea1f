"""ROCTX's ranges from libroctx64, which torch uses. It tells only roctracer, whoever traces HIP."""

from __future__ import annotations

from ctypes import c_void_p

from marey import _native
from marey.patching.hooks import Undo
from marey.sources.gpu import locate
from marey.sources.gpu.library import Library

DOMAIN = 6


def subscribe() -> Undo:
    """Does nothing unless the program has loaded libroctx64. Raises OSError."""
    if not locate.loaded(locate.ROCTX) or not (path := locate.find_roctracer()):
        return lambda: None
    roctracer, callback = Library(path), c_void_p(_native.ROCTRACER_ON_ROCTX)
    roctracer.status_of("roctracer_enable_domain_callback", DOMAIN, callback, None)

    def unsubscribe() -> None:
        roctracer.status_of("roctracer_disable_domain_callback", DOMAIN)

    return unsubscribe
