"""The dashboard in a real browser, against real servers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tdserve_client import Client
from tdserve_client.simulators import Boyan, Star
from tests.browser import chromium, sign_in
from tests.servers import Server, clean_environment

TOKEN = "dashboard-secret"


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """A page on which no script may fail, break the content security policy, or ask another host for anything."""
    page = browser.new_page()
    errors, hosts = [], set()
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
    yield page
    page.close()
    assert [error for error in errors if not error.startswith("Failed to load resource")] == []
    assert len(hosts) == 1


@pytest.fixture
def client(server):
    with Client(server.url) as connected:
        yield connected


def show(page, server, name):
    page.goto(f"{server.url}/#{name}")
    page.get_by_label("Find a session").fill(name)
    expect(page.locator("#name")).to_have_text(name)


def fact(page, label):
    return page.locator(f"#detail dt:text-is('{label}') + dd")


def test_a_session_is_followed_as_it_learns(page, server, client, name):
    boyan = Boyan()
    session = client.session(name, algorithm="lstd", **boyan.settings)
    show(page, server, name)
    expect(page.locator("#status")).to_have_text("new")
    expect(page.locator("#curve")).to_contain_text("Nothing to draw yet")
    expect(page.get_by_text("Every weight is zero")).to_be_visible()
    expect(page.locator(".session .rate")).to_have_text("idle")

    session.learn_many(**boyan.steps(20_000))
    expect(page.locator(".session .rate")).to_have_text(re.compile(r"^[\d.]+K/s$"))
    expect(page.locator(".session .status")).to_have_text("converged")
    expect(fact(page, "Steps")).to_have_text("20,000")
    expect(page.locator(".weight .name")).to_have_text(["near12", "near8", "near4", "near0"])
    values = [float(text) for text in page.locator(".weight .value").all_inner_texts()]
    assert values == pytest.approx(session.weights(top=4).values, rel=1e-3)
    diagnostics = session.describe()["diagnostics"]
    assert float(fact(page, "Return error").inner_text()) == pytest.approx(diagnostics["return_rmse"], rel=1e-3)
    line = page.locator("#curve path[data-field=td_rmse]").get_attribute("d")
    assert line.count(",") == len(session.history()["points"])

    expect(page.locator("#curve figcaption")).to_contain_text("at 20,000 steps")
    page.locator("#curve svg").hover(position={"x": 1, "y": 50})
    expect(page.locator("#curve figcaption")).to_contain_text(f"at {session.history()['points'][0]['steps']} steps")


def test_td_on_bairds_star_shows_as_diverged_within_1000_steps(page, server, client, name):
    star = Star(target="solid")
    client.session(name, algorithm="td", alpha=0.01, **star.settings).learn_many(**star.steps(1000))
    show(page, server, name)
    expect(page.locator("#status")).to_have_text("diverged")
    expect(page.locator("#diverged")).to_be_visible()
    expect(fact(page, "Return error")).to_have_text("–")  # noqa: RUF001
    page.get_by_label("Status").select_option("learning")
    expect(page.get_by_text("No session matches")).to_be_visible()
    page.get_by_label("Status").select_option("diverged")
    expect(page.locator(".session .status")).to_have_text("diverged")


def test_names_that_look_like_markup_stay_text(page, server, client, name):
    names = ["<img src=x onerror=alert(1)>", "</span><script>alert(1)</script>", '"><b>&amp;', "__proto__", "é 温度"]
    client.session(name, algorithm="td", alpha=1, gamma=0, features=names).learn([5, 4, 3, 2, 1], 1, terminated=True)
    show(page, server, name)
    expect(page.locator(".weight .name")).to_have_text(names)
    expect(page.locator(".weight .name *")).to_have_count(0)

    page.goto(f"{server.url}/#<b>../../healthz")
    expect(page.locator("#problem")).to_contain_text("Cannot show")
    expect(page.locator("#problem *")).to_have_count(0)


@pytest.mark.parametrize("reward", [0, 1e-40, -1e40])
def test_extreme_numbers_and_unnamed_features_are_drawn(page, server, client, name, reward):
    session = client.session(name, algorithm="td", alpha=1, gamma=0, features=2, index_base=1)
    session.learn([0, 1], reward, terminated=True)
    show(page, server, name)
    expect(page.locator(".weight .name")).to_have_text(["feature 2"] if reward else [])
    assert not re.search("NaN|Infinity|undefined|null", page.locator("#detail").inner_html())


def test_a_deleted_session_is_said_to_be_gone_until_it_is_made_again(page, server, client, name):
    client.session(f"other-{name}", features=2, gamma=0.9)
    session = client.session(name, features=2, gamma=0.9)
    show(page, server, name)
    session.delete()
    expect(page.locator("#problem")).to_contain_text("was deleted")
    expect(page.locator("#detail")).to_be_hidden()
    expect(page.locator(".session .name")).to_have_text([f"other-{name}"])
    client.session(name, features=3, gamma=0.9)
    expect(fact(page, "Features")).to_have_text("3")
    expect(page.locator("#problem")).to_be_hidden()


def test_a_newcomer_signs_in_types_what_is_shown_and_sits_out_a_restart(page, tmp_path):
    with Server(tmp_path / "store.db", env={"TDSERVE_TOKEN": TOKEN}) as server:
        page.goto(server.url)
        expect(page.get_by_text("This server needs a token")).to_be_visible()
        expect(page.get_by_text("refused that token")).to_be_hidden()
        sign_in(page, "wrong")
        expect(page.get_by_text("refused that token")).to_be_visible()
        sign_in(page, TOKEN)
        expect(page.get_by_text("No sessions yet")).to_be_visible()
        assert TOKEN not in page.url + page.content()

        typed = "\n".join(page.locator("#welcome pre").all_inner_texts()).replace("your-token", TOKEN)
        environment = clean_environment(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        subprocess.run(["sh", "-ec", typed], env=environment, check=True)
        expect(page.locator(".session .name")).to_have_text(["chain", "first"])
        page.get_by_role("link", name="first").click()
        expect(fact(page, "Steps")).to_have_text("1")
        page.reload()
        expect(page.locator("#name")).to_have_text("first")

        server.kill()
        expect(page.get_by_text("The server is not answering")).to_be_visible()
        expect(fact(page, "Steps")).to_be_visible()
        server.start()
        with Client(server.url, TOKEN) as client:
            client.session("first").learn([0, 1], 1, terminated=True)
        expect(fact(page, "Steps")).to_have_text("2")
        expect(page.locator("#offline")).to_be_hidden()


def test_any_of_many_sessions_is_found_while_few_are_on_the_page(page):
    with Server("memory") as server:
        for number in range(1100):  # more than one page of the listing
            settings = {"algorithm": "td", "features": 2, "gamma": 0.9}
            server.http.put(f"/v1/sessions/robot-{number:04}", json=settings).raise_for_status()
        page.goto(server.url)
        expect(page.locator("#totals")).to_have_text("1,100 sessions")
        expect(page.locator(".session")).to_have_count(100)
        page.get_by_role("button", name="Show more (1,000 left)").click()
        expect(page.locator(".session")).to_have_count(200)
        page.get_by_label("Find a session").fill("T-1099")
        page.get_by_role("link", name="robot-1099").click()
        expect(page.locator("#name")).to_have_text("robot-1099")
