"""Finding and choosing a session."""

import re

from playwright.sync_api import expect

from tests.dashboard.pages import DESKTOP, PHONE, TABLET, fact, refresh, show

SMALL = {"algorithm": "td", "features": 2, "gamma": 0.9, "alpha": 0.1}
CUT_OFF = """names => names.filter(name => name.scrollWidth > name.clientWidth + 1
    || name.getBoundingClientRect().right > document.documentElement.clientWidth).length"""


def test_the_default_selection_is_in_the_address_and_the_list_is_brief(page, server, client, name):
    first = f"0-{name}"
    client.session(first, features=["a-feature-name", "b"], gamma=0.9)
    with page.expect_response(re.compile(r"v1/sessions\?")) as listing:
        page.goto(server.url)
    assert first in listing.value.text()
    assert "a-feature-name" not in listing.value.text()
    selected = listing.value.json()["sessions"][0]["name"]
    expect(page).to_have_url(re.compile(f"/#{selected}"))
    expect(page.locator("#name")).to_have_text(selected)


def test_long_names_are_whole_at_every_width(page, server, client, name):
    long_name = f"{name}_{'sweep_cartpole_tdc_ist_' * 4}seed7"
    features = ["tiling 6: obs[0] -0.625 to -0.375, obs[1] 0.167 to 0.833", "x" * 256]
    session = client.session(long_name, **SMALL | {"features": features}, predictions=[{"name": "p" * 256}])
    session.learn([2, 1], 1, terminated=True)
    show(page, server, long_name)
    expect(page.locator(".weight .name")).to_have_count(2)
    assert sorted(page.locator(".weight .name").all_inner_texts()) == features
    for size in PHONE, TABLET, DESKTOP:
        page.set_viewport_size(size)
        assert page.locator(".name, h1, h2").evaluate_all(CUT_OFF) == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]


def test_the_keyboard_opens_the_focused_session_and_goes_on_into_it(page, server, client, name):
    for suffix in "bcd":
        client.session(f"{name}-{suffix}", **SMALL)
    show(page, server, f"{name}-b")
    page.get_by_label("Find a session").fill(name)
    for key in "Tab", "Tab", "ArrowDown":
        page.keyboard.press(key)
    client.session(f"{name}-a", **SMALL)
    refresh(page)
    expect(page.locator(".session")).to_have_count(4)
    page.keyboard.press("Enter")
    expect(page.locator("#name")).to_have_text(f"{name}-c")
    expect(page.locator("#name")).to_be_focused()
    expect(page.locator("#curve")).to_be_visible()
    page.keyboard.press("Tab")
    expect(page.locator("#curve svg")).to_be_focused()
    page.keyboard.press("Shift+Tab")
    expect(page.locator(".session:focus .name")).to_have_text(f"{name}-c")
    page.go_back()
    expect(page.locator("#name")).to_have_text(f"{name}-b")


def test_another_session_is_never_shown_while_one_loads(page, server, client, name):
    client.session(name, **SMALL | {"features": ["old", "other"]}).learn([1, 0], 1, terminated=True)
    client.session(f"{name}-next", **SMALL)
    show(page, server, name)
    expect(page.locator(".weight .name")).to_have_text(["old"])
    held = []
    page.route(re.compile("-next/"), lambda route: held.append(route))
    page.get_by_role("link", name=f"{name}-next").click()
    shown = page.locator("#detail").inner_text()
    assert (shown.split()[:2], shown.count("Loading…")) == ([f"{name}-next", "new"], 2)
    assert not re.search(r"\bold\b|TD error", shown)

    while len(held) < 2:
        page.wait_for_timeout(10)
    next(route for route in held if "/history" in route.request.url).continue_()
    expect(page.locator("#curve")).to_contain_text("Nothing to draw yet")  # slow weights hold up nothing else
    next(route for route in held if "/weights" in route.request.url).abort()
    expect(page.locator("#weights .waiting")).to_have_text("The server is not answering.")
    page.unroute_all()
    refresh(page)
    expect(page.get_by_text("Every weight is zero")).to_be_visible()


def test_a_deleted_session_is_said_to_be_gone_until_it_is_made_again(page, server, client, name):
    client.session(f"other-{name}", **SMALL)
    session = client.session(name, **SMALL)
    show(page, server, name)
    session.delete()
    refresh(page)
    expect(page.locator("#problem")).to_contain_text("was deleted")
    expect(page.locator("#detail")).to_be_hidden()
    client.session(name, features=3, gamma=0.9)
    refresh(page)
    expect(fact(page, "Features")).to_have_text("3")
    expect(page.locator("#problem")).to_be_hidden()


def test_any_of_many_sessions_is_found_while_few_are_on_the_page(page, server, client, name):
    for number in range(120):
        server.http.put(f"/v1/sessions/{name}-robot-{number:03}", json=SMALL).raise_for_status()
    page.route(re.compile(r"v1/sessions\?"), lambda route: route.continue_(url=f"{route.request.url}&limit=50"))
    show(page, server, f"{name}-robot-000")
    page.get_by_label("Find a session").fill(name)
    expect(page.locator(".session")).to_have_count(100)
    page.get_by_role("button", name="Show more (20 left)").click()
    expect(page.locator(".session")).to_have_count(120)
    assert page.locator("#sessions").evaluate("list => list.scrollTop") > 0
    page.get_by_label("Find a session").fill(f"{name}-ROBOT-0")
    assert page.locator("#sessions").evaluate("list => list.scrollTop") == 0
    page.get_by_label("Status").select_option("diverged")
    expect(page.get_by_text("No session matches")).to_be_visible()
    page.get_by_label("Status").select_option("new")
    page.get_by_label("Find a session").fill("robot-119")
    page.get_by_role("link", name="robot-119").click()
    expect(page.locator("#name")).to_have_text(f"{name}-robot-119")
