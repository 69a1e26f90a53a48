"""The dashboard in one real browser, against real servers."""

import pytest

from tdserve_client import Client
from tests.browser import chromium
from tests.dashboard.pages import DESKTOP


@pytest.fixture(scope="package")
def tab():
    """One for all the tests, since opening it costs more than most of them."""
    with chromium() as browser:
        tab = browser.new_page(has_touch=True, reduced_motion="reduce")
        tab.clock.install()  # it runs as usual, and a test may put it forward
        yield tab


@pytest.fixture
def page(tab):
    """A page on which no script may fail, break the content security policy, or ask another host for anything."""
    errors, hosts = [], set()
    listeners = {
        "pageerror": lambda error: errors.append(error.message),
        "console": lambda message: message.type == "error" and errors.append(message.text),
        "request": lambda request: request.url.startswith("http") and hosts.add(request.url.split("/")[2]),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size(DESKTOP)
    yield tab
    tab.unroute_all(behavior="ignoreErrors")
    tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert [error for error in errors if not error.startswith("Failed to load resource")] == []
    assert len(hosts) == 1


@pytest.fixture
def client(server, name):
    """Afterwards, the sessions whose names hold the test's are deleted."""
    with Client(server.url) as connected:
        yield connected
    for session in server.http.get("/v1/sessions?brief=true&limit=10000").json()["sessions"]:
        if name in session["name"]:
            server.http.delete(f"/v1/sessions/{session['name']}")
