"""Jobs that still run, and jobs that were killed, in a browser."""

import sys

import pytest
from support import MAREY, write_script
from support.browser import both_ways, reported
from support.processes import OUTPUT, finish, hear, say, started, started_python

pytestmark = pytest.mark.browser

# Each line that it hears is some spans, with a pause after each.
SPEAKER = f"""
    import marey, sys, time
    with marey.profile({OUTPUT!r}, python="off", sources=[]), marey.span("whole"):
        print("ready")
        for line in sys.stdin:
            for name in line.split():
                with marey.span(name):
                    time.sleep(0.02)
                time.sleep(0.02)
            print("done")
"""


def record(program, names):
    say(program, names)
    hear(program)


def wait_for_events(tab, count):
    tab.page.locator(f".corner:text-is('{count} events')").wait_for()
    tab.settle()


def is_following(tab):
    return tab.page.get_by_role("button", name="Follow").get_attribute("aria-pressed") == "true"


def test_a_selection_pauses_following_and_outlasts_new_readings(tab, show):
    with started_python(SPEAKER) as program:
        hear(program)
        record(program, "work work work")
        tab.open(show("view", OUTPUT), page="timeline")
        assert (is_following(tab), tab.text(".timeline .age")) == (True, "")
        record(program, "later")
        wait_for_events(tab, 5)

        tab.search("work")
        tab.press("Enter")
        start_ms = float(tab.facts()["start"].split()[0])

        def is_still_chosen():
            now_ms = float(tab.facts()["start"].split()[0])
            return tab.text(".panel h2") == "work" and now_ms == pytest.approx(start_ms, abs=0.1)

        assert not is_following(tab)
        record(program, "more more")
        tab.page.get_by_text("Paused. This view is").wait_for()
        assert tab.text(".corner") == "5 events"
        tab.go("overview")
        assert "still recording. This page shows it as of" in tab.text(".age")
        tab.go("timeline")
        assert (is_still_chosen(), is_following(tab)) == (True, False)

        tab.click("button:text-is('Follow')")
        wait_for_events(tab, 7)
        assert (is_still_chosen(), is_following(tab)) == (True, True)
        assert tab.text(".timeline .age") == ""
        record(program, "last")
        tab.reload()
        wait_for_events(tab, 8)
        assert (is_still_chosen(), is_following(tab)) == (True, True)


def test_follow_keeps_the_end_on_show_at_the_same_zoom(tab, show):
    with started_python(SPEAKER) as program:
        hear(program)
        record(program, "early " * 5)
        tab.open(show("view", OUTPUT), page="timeline", view="0_50000000")
        assert not is_following(tab)
        tab.click("button:text-is('Follow')")
        record(program, "late " * 5)
        wait_for_events(tab, 11)
        start, end = tab.view()
        assert start > 300_000_000
        assert end - start == pytest.approx(50_000_000, abs=2)
        tab.page.mouse.move(*tab.middle_of("canvas.bands"))
        tab.wheel(-5000, 0)
        assert not is_following(tab)


def test_a_recording_is_followed_from_before_its_first_process_to_its_end(tab, show):
    source = "import marey, sys\nwith marey.span('late'): print('ready', flush=True); input()"
    script = f'echo started; read _; exec "$0" {write_script(source)}'
    with started(MAREY, "run", "-o", OUTPUT, "--", "sh", "-c", script, sys.executable) as run:
        hear(run)
        tab.open(show("view", OUTPUT), page="timeline")
        assert tab.text(".corner") == "0 events"
        say(run)
        hear(run)
        tab.page.locator(".band.track").first.wait_for()
        say(run)
        finish(run)
    tab.page.get_by_role("button", name="Follow").wait_for(state="detached")
    tab.search("late")
    assert "unfinished" not in tab.facts()["duration"]


@both_ways
def test_a_killed_job_leads_to_the_moment_of_the_kill(tab, show, command):
    source = f"""
        import marey, time
        with marey.profile({OUTPUT!r}, python="off", sources=[]):
            for _ in range(3):
                time.sleep(0.5)
                marey.step()
            with marey.span("saving"):
                with marey.span("a part"):
                    pass
                print("ready")
                input()
    """
    with started_python(source) as program:
        hear(program)
        program.kill()
        program.wait()
    tab.open(show(command, OUTPUT), page="overview")
    assert f"pid {program.pid}) was killed at" in tab.text("[aria-label=Killed]")
    tab.click("text=Show that moment")
    mark, (start, end) = int(tab.address()["mark"]), tab.view()
    assert 1_000_000_000 < start < mark <= end
    tab.click("text=Show all")
    tab.click("text=Go to that moment")
    assert tab.view() == (start, end)
    tab.search("saving")
    assert tab.facts()["duration"].startswith("unfinished")


def test_a_job_that_still_runs_is_not_called_killed(tab):
    with started_python(SPEAKER) as program:
        hear(program)
        tab.open(reported(OUTPUT))
    assert "killed" not in tab.text()
    tab.go("timeline")
    assert "killed" not in tab.text()
