"""The dashboard in one real browser, against real servers."""

import pytest

from tdserve_client import Client
from tests.browser import chromium


@pytest.fixture(scope="package")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="package")
def context(browser):
    context = browser.new_context(has_touch=True)
    context.clock.install()  # it runs as usual, and a test may put it forward
    return context


@pytest.fixture
def page(context):
    """A page on which no script may fail, break the content security policy, or ask another host for anything."""
    page = context.new_page()
    errors, hosts = [], set()
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda request: request.url.startswith("http") and hosts.add(request.url.split("/")[2]))
    yield page
    page.close()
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
