"""What deploy/haproxy.cfg does with requests."""

import json
import signal

import httpx
import pytest
from playwright.sync_api import expect
from websockets.sync.client import connect

from tests.browser import chromium, sign_in
from tests.cluster.work import SETTINGS, TOKEN, transitions
from tests.haproxy import Proxy
from tests.servers import Server


def test_a_name_always_reaches_one_node_and_a_lost_node_gives_503(haproxy):
    """These nodes share no store, so a request that went astray would find no session."""
    (transition,) = transitions(1)
    with Server("memory") as first, Server("memory") as second, Proxy(first, second) as proxy:
        for number in range(12):
            path = f"/v1/sessions/s{number}"
            proxy.http.put(path, json=SETTINGS[0]).raise_for_status()
            proxy.http.post(f"/v1/sessions/%73{number}/transitions", json=transition).raise_for_status()
            with connect(f"{proxy.url.replace('http', 'ws')}{path}/stream") as socket:
                socket.send(json.dumps(transition))
                assert json.loads(socket.recv(30))["steps"] == 2
            assert proxy.http.get(path, params={"query": number}).json()["steps"] == 2
        on_first, on_second = (node.http.get("/v1/sessions").json()["sessions"] for node in (first, second))
        assert on_first and on_second

        second.kill()
        for session in on_first:
            proxy.http.get(f"/v1/sessions/{session['name']}").raise_for_status()

        first.process.send_signal(signal.SIGSTOP)
        with pytest.raises(httpx.RemoteProtocolError):  # cut off, once the node is found frozen
            proxy.http.get(f"/v1/sessions/{on_first[0]['name']}")
        response = proxy.http.get("/v1/sessions")
        assert (response.status_code, response.json()["code"]) == (503, "unavailable")


def test_the_dashboard_works_through_the_proxy(nodes, proxy, name):
    names = [f"{name}-{number}" for number in range(2)]
    for node, member in zip(nodes, names, strict=True):
        node.http.put(f"/v1/sessions/{member}", json=SETTINGS[0]).raise_for_status()
    with chromium() as browser:
        page = browser.new_page()
        page.goto(proxy.url)
        sign_in(page, TOKEN)
        page.get_by_label("Find a session").fill(name)
        expect(page.locator(".session .name")).to_have_text(names)
        page.get_by_role("link", name=names[1]).click()
        proxy.http.post(f"/v1/sessions/{names[1]}/transitions", json=transitions(50)).raise_for_status()
        expect(page.locator(".session .progress").last).to_contain_text("50 steps")
        expect(page.locator("#curve figcaption")).to_contain_text("at 50 steps")
        expect(page.locator(".weight")).to_have_count(6)
