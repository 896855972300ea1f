"""Captures change the environment for their children, while other threads are reading it."""

import pytest
from support import run_python

pytestmark = pytest.mark.quick


def test_a_stop_does_not_break_another_threads_walk_over_the_environment():
    run_python("""
        import os, sys, threading, marey
        before = dict(os.environ)
        capture = marey.profile("out.marey").start()
        is_walking, may_go_on, seen = threading.Event(), threading.Lock(), {}

        def walk():
            for name, value in os.environ.items():
                is_walking.set()
                with may_go_on:
                    seen[name] = value

        with may_go_on:
            (walker := threading.Thread(target=walk)).start()
            is_walking.wait()
            capture.stop()
        walker.join()
        assert seen["MAREY_CAPTURES"] == ""

        marey.profile("later.marey").start().stop()
        assert dict(os.environ) == before
    """)


def test_a_child_takes_the_emptied_variables_for_unset():
    run_python("""
        import os, subprocess, sys, threading, marey
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        marey.profile("out.marey").start().stop()
        assert os.environ["MAREY_CAPTURES"] == ""
        check = "import sys; assert 'marey' not in sys.modules and '' not in sys.path[1:]"
        subprocess.run([sys.executable, "-c", check], check=True)
    """)


def test_native_code_sees_each_change_and_may_keep_reading_what_it_saw():
    run_python("""
        import ctypes, itertools, os, marey
        libc = ctypes.CDLL(None)
        libc.getenv.restype = ctypes.c_char_p

        def environment_now():
            address = ctypes.c_void_p.in_dll(libc, "environ").value
            entries = ctypes.cast(address, ctypes.POINTER(ctypes.c_char_p))
            return lambda: list(itertools.takewhile(bool, entries))

        with marey.profile("out.marey"):
            assert libc.getenv(b"MAREY_CAPTURES") == os.environb[b"MAREY_CAPTURES"]
            read = environment_now()
            seen = read()
        assert libc.getenv(b"MAREY_CAPTURES") is None
        assert read() == seen

        os.environ["THE_PROGRAMS_OWN"] = "kept"
        marey.profile("later.marey").start().stop()
        assert libc.getenv(b"THE_PROGRAMS_OWN") == b"kept"
    """)
