"""A newcomer's first minutes, on a server with a token: behind a proxy's path prefix, and on PostgreSQL."""

import os
import re
import signal
import socket
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.browser import sign_in
from tests.dashboard.pages import fact, refresh, shell_environment
from tests.haproxy import HAPROXY
from tests.servers import Server

PREFIX = "/lab/learner"
CONFIG = """
defaults
    mode http
    retries 0
    timeout connect 5s
    timeout client 1m
    timeout server 1m
listen prefixed
    bind fd@{descriptor}
    http-request return status 404 unless {{ path_beg {prefix}/ }}
    http-request replace-path ^{prefix}(.*) \\1
    server tdserve 127.0.0.1:{port}
"""


@contextmanager
def behind_prefix(server, folder):
    """HAProxy, which serves nothing outside the prefix. Gives the server's address through it."""
    if HAPROXY is None:
        pytest.skip("HAProxy is not installed")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = folder / "haproxy.cfg"
        config.write_text(CONFIG.format(descriptor=listener.fileno(), prefix=PREFIX, port=server.port))
        with subprocess.Popen([HAPROXY, "-db", "-f", config], pass_fds=[listener.fileno()]) as proxy:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}{PREFIX}"
            finally:
                proxy.kill()


@contextmanager
def running(command):
    with subprocess.Popen(["sh", "-ec", command], env=shell_environment(), start_new_session=True) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def typed(page, example, token):
    return "\n".join(page.locator(f"#token-example, {example}").all_inner_texts()).replace("your-token", token)


def test_behind_a_prefix_the_welcome_gives_something_to_watch_until_the_server_hangs_and_dies(page, tmp_path):
    token = "dashboard-secret"
    with Server(tmp_path / "store.db", env={"TDSERVE_TOKEN": token}) as server, behind_prefix(server, tmp_path) as url:
        page.goto(f"{url}/")
        sign_in(page, token)
        expect(page.get_by_text("No sessions yet")).to_be_visible()
        assert token not in page.url + page.content()
        with running(typed(page, "#simulate-example", token)) as simulator:
            page.get_by_role("link", name="API reference").click()
            page.get_by_text("Health", exact=True).click()
            page.get_by_role("button", name="Try it out").click()
            with page.expect_response(f"{url}/healthz") as tried:
                page.get_by_role("button", name="Execute").click()
            assert tried.value.ok

            page.goto(f"{url}/")
            expect(page.locator("#totals")).to_have_text(re.compile(r"1 session · [\d.]+/s"))
            expect(page.locator(".weight").first).to_be_visible()
            assert (page.url, simulator.poll()) == (f"{url}/#chain", None)

            server.process.send_signal(signal.SIGSTOP)
            for _ in range(5):  # seconds, where a request is given up after 30
                refresh(page)
                page.wait_for_timeout(50)
            expect(page.locator("#offline")).to_contain_text("The server is not answering.", timeout=4000)
            expect(page.locator("#totals")).to_have_text("1 session")
            expect(page.locator(".rate")).to_have_text("")
            server.kill()
            expect(page.locator("#offline")).to_contain_text(re.compile(r"not answering\. A proxy says 50\d\."))


def test_on_postgresql_a_newcomer_signs_in_types_what_is_shown_and_sits_out_a_restart(page, postgres):
    token = "grüne-Tür-鍵"
    with Server(postgres.new_database(), env={"TDSERVE_TOKEN": token}) as server:
        page.goto(server.url)
        expect(page.get_by_text("This server needs a token")).to_be_visible()
        expect(page.get_by_text("refused that token")).to_be_hidden()
        sign_in(page, "wröng")
        expect(page.get_by_text("refused that token")).to_be_visible()
        sign_in(page, token)
        expect(page.get_by_text("No sessions yet")).to_be_visible()
        commands = ["sh", "-ec", typed(page, "#curl-example", token)]
        subprocess.run(commands, env=shell_environment(), check=True)
        refresh(page)
        expect(fact(page, "Steps")).to_have_text("1")
        expect(page.locator("#weight-count")).to_contain_text(re.compile("at 1 step|Every weight"))

        server.stop()
        refresh(page)
        expect(page.locator("#offline")).to_contain_text("The server is not answering. This is how things stood at")
        assert "fetch" not in page.locator("body").inner_text()
        expect(fact(page, "Steps")).to_be_visible()
        server.start()
        subprocess.run(commands, env=shell_environment(), check=True)
        refresh(page)
        expect(page.locator("#curve figcaption")).to_contain_text("at 2 steps")
        expect(page.locator("#offline")).to_be_hidden()
