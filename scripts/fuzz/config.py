"""Fuzzes Kineto's config language."""

import contextlib
import os
from collections.abc import Iterator

from marey.control import request
from marey.control.kineto import config_language, requests

SOURCES = ["src/marey/control/kineto/config_language.py"]


def parse(data: bytes) -> None:
    with contextlib.suppress(config_language.ConfigError):
        config = config_language.parse(data, "the config", is_base=len(data) % 3 == 0)
        allowed = os.getcwd()
        # As a relative name, so that the fuzzer need not guess this folder.
        name = config_language.output_name(config.settings.get("log_file", ""), 1)
        if requests.is_confined(path := f"{allowed}/{name}", allowed):
            assert os.path.normpath(path).startswith(f"{allowed}/"), "the trace leaves its folder"
        for has_steps in (False, True):
            wanted = config_language.request_for(config, allowed, has_steps=has_steps)
            assert request.decode(wanted.encode(), ()).folder == allowed


def seeds() -> Iterator[bytes]:
    by_time = "PROFILE_START_TIME=0\nACTIVITIES_LOG_FILE=a.json # note\nACTIVITIES_DURATION_MSECS=5"
    yield by_time.encode()
    yield by_time.encode("utf-16")
    yield b"ACTIVITIES_ITERATIONS = 3\r\nPROFILE_START_ITERATION_ROUNDUP=2\nPROFILE_WITH_STACK=yes"
    yield b"ACTIVITY_TYPES=kernel,xpu_sync\nPROFILE_MEMORY=true\nENABLE_SIGUSR2=1\nOTHER=1\n"
