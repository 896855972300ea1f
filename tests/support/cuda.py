"""Runs programs on the simulated NVIDIA GPU of stand_ins/cuda, through marey's production path."""

import functools
import os
import textwrap

from . import run_python
from .native_build import STAND_INS, build_library, vendor_kit

SOURCES = STAND_INS / "cuda"
RELEASES = ("12.9", "13.0")
CUPTI_VERSIONS = {"12.9": 28, "13.0": 130001}
# From here on a timestamp callback loses no kernels.
FIXED_CUPTI_VERSION = 130101

PRELUDE = """
import json, os, sys, threading, time
import marey
import simulated_gpu as gpu

def capture(name="out", **options):
    return marey.profile(f"{name}.marey", **{"python": "off", **options})
"""


def cupti_name(release):
    return f"libcupti.so.{release.partition('.')[0]}"


def real_cupti(release):
    return vendor_kit(f"cupti-{release}") / "lib" / cupti_name(release)


@functools.cache
def driver_library():
    sources = [SOURCES / name for name in ("driver.cpp", "program.cpp", "streams.cpp")]
    return build_library("libcuda.so.1", sources, kits=["cupti-13.0", "cuda"])


@functools.cache
def cupti_library(release="13.0"):
    driver = driver_library()
    flags = [f'-DREAL_CUPTI="{real_cupti(release)}"', driver, f"-Wl,-rpath,{driver.parent}", "-ldl"]
    kits = [f"cupti-{release}", "cuda"]
    return build_library(cupti_name(release), [SOURCES / "cupti.cpp"], kits=kits, flags=flags)


def version_library(name, function, version):
    flags = [f"-DVERSION_FUNCTION={function}", f"-DVERSION={version}"]
    return build_library(name, [SOURCES / "versions.c"], flags=flags)


def environment(release="13.0", **variables):
    """For a process on the simulated GPU. Upper-case names go in as they are, and the others are
    variables of gpu.h. With no `release`, marey has to find a CUPTI by itself.
    """
    simulated = [f"{name}={value}" for name, value in variables.items() if name.islower()]
    library_path = [str(driver_library().parent), os.environ.get("LD_LIBRARY_PATH")]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, library_path)),
        "PYTHONPATH": str(SOURCES),
        "PYTHONDONTWRITEBYTECODE": "1",
        "SIMULATED_GPU": " ".join(simulated),
        **({"MAREY_CUPTI_LIBRARY": str(cupti_library(release))} if release else {}),
        **{name: str(value) for name, value in variables.items() if name.isupper()},
    }


def program(source, is_initialised=True):
    return PRELUDE + ("gpu.initialise()\n" if is_initialised else "") + textwrap.dedent(source)


def run_on_gpu(source, release="13.0", *, is_initialised=True, **variables):
    return run_python(program(source, is_initialised), env=environment(release, **variables))
