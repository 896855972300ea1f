"""native/record/hooks/nvtx_abi.h against NVIDIA's headers."""

import re

from support import REPOSITORY, run
from support.native_build import STAND_INS, compiler_for, vendor_kit

CHECK = STAND_INS / "nvtx" / "abi.cpp"
NATIVE = REPOSITORY / "native"


def test_constants_layouts_and_prototypes_agree():
    includes = [f"-isystem{vendor_kit('nvtx') / 'include'}", f"-I{NATIVE}"]
    run(*compiler_for(CHECK), "-fsyntax-only", *includes, CHECK)


def test_every_constant_is_checked():
    constants = re.findall(
        r"\b(k[A-Z]\w*) =", (NATIVE / "record" / "hooks" / "nvtx_abi.h").read_text()
    )
    prefixes = {"SAME_NUMBER": "", "CORE_SLOT": "k", "DOMAIN_SLOT": "kDomain"}
    checks = re.findall(rf"^({'|'.join(prefixes)})\((\w+)", CHECK.read_text(), re.MULTILINE)
    assert {prefixes[macro] + name for macro, name in checks} == set(constants)
