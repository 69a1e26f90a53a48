"""One session's curve, weights and diagnostics."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tdserve_client.simulators import Boyan, Star
from tests.dashboard.pages import fact, number, refresh, show


def test_a_session_is_followed_as_it_learns(page, server, client, name):
    boyan = Boyan()
    session = client.session(name, algorithm="lstd", **boyan.settings)
    show(page, server, name)
    expect(page.locator("#status")).to_have_text("new")
    expect(page.locator("#curve")).to_contain_text("Nothing to draw yet")
    expect(page.get_by_text("Every weight is zero")).to_be_visible()

    session.learn_many(**boyan.steps(20_480))
    refresh(page)
    expect(page.locator(".session .rate")).to_have_text(re.compile(r"^[\d.]+K?/s$"))
    expect(page.locator(".session .status")).to_have_text("converged")
    expect(page.locator("#weight-count")).to_have_text("4 of 4 non-zero weights, at 20,480 steps")
    weights = session.weights(order="effect")
    expect(page.locator(".weight .name")).to_have_text(weights.names)
    assert [*map(float, page.locator(".weight .value").all_inner_texts())] == pytest.approx(weights.values, rel=1e-3)
    expect(page.locator("#curve figcaption")).to_contain_text("at 20,480 steps")
    points = session.history()["points"]
    for label, field in ("Return error", "return_rmse"), ("TD error", "td_rmse"), ("Start value", "start_value"):
        assert number(fact(page, label)) == pytest.approx(points[-1][field], rel=1e-3)  # and there is only one
    assert page.locator("#curve [data-series='TD error']").get_attribute("d").count(",") == len(points)


def test_a_reading_of_the_curve_stays_through_refreshes_by_pointer_touch_and_keys(page, server, client, name):
    boyan = Boyan()
    session = client.session(name, algorithm="td", **boyan.settings)
    session.learn_many(**boyan.steps(320))
    show(page, server, name)
    chart, caption = page.locator("#curve svg"), page.locator("#curve figcaption p")

    def learn_more():
        corners = page.locator("#curve [data-series='TD error']")
        before = corners.get_attribute("d")
        session.learn_many(**boyan.steps(16))
        refresh(page)
        expect(corners).not_to_have_attribute("d", before)

    chart.hover(position={"x": 1, "y": 50})
    learn_more()
    expect(caption).to_contain_text("at 16 steps")
    page.mouse.move(0, 0)
    expect(caption).to_contain_text("at 336 steps")
    chart.tap(position={"x": 1, "y": 50})
    learn_more()
    expect(caption).to_contain_text("at 16 steps")
    chart.press("ArrowRight")
    expect(caption).to_contain_text("at 32 steps")
    assert number(fact(page, "TD error")) == pytest.approx(session.history()["points"][1]["td_rmse"], rel=1e-3)
    page.locator("#name").tap()
    expect(caption).to_contain_text("at 352 steps")


def test_weights_are_ranked_by_effect_and_all_can_be_seen(page, server, client, name):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(500, 40))
    reward = 3 * rows[:, 1] + rng.normal(size=500)
    rows[:, 0] *= 1e-6
    names = ["tiny units", "useful", *(f"noise {n}" for n in range(38))]
    client.session(name, algorithm="lstd", features=names, gamma=0.1).learn_many(rows, reward, rows)
    show(page, server, name)
    expect(page.locator("#weight-count")).to_contain_text("16 of 40")
    expect(page.locator(".weight .name").first).to_have_text("useful")
    page.locator("#more-weights").click()
    expect(page.locator(".weight")).to_have_count(40)
    expect(page.locator("#more-weights")).to_be_hidden()
    page.get_by_label("Order of weights").select_option("size")
    expect(page.locator(".weight .name").first).to_have_text("tiny units")

    expect(page.locator("#curve-note")).to_contain_text("transitions are breaks")
    assert not re.search("Start value|Episodes|rho", page.locator("#detail").inner_text())


def test_a_change_is_marked_and_glitches_are_counted(page, server, client, name):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(6001, 3))
    reward = np.where(np.arange(6000) < 4000, 1, -1) * rows[:-1, 0] + 0.1 * rng.normal(size=6000)
    rows[2000, 1] = 1e6
    session = client.session(name, features=3, gamma=0.5)
    session.learn_many(rows[:-1], reward, rows[1:])
    diagnostics = session.describe()["diagnostics"]
    (change,) = diagnostics["changes"]
    show(page, server, name)
    expect(fact(page, "Set aside")).to_have_text("1")
    expect(page.locator("#diagnostics")).to_contain_text(f"at step {change:,}")
    expect(page.locator("#curve text.mark")).to_have_text("followed a change")
    left, right = (float(page.locator("#curve .grid").first.get_attribute(end)) for end in ("x1", "x2"))
    mark = float(page.locator("#curve line.mark").get_attribute("x1"))
    assert (mark - left) / (right - left) == pytest.approx(change / 6000)


def test_off_policy_the_projected_error_stands_in_for_the_return_error(page, server, client, name):
    star = Star(target="solid", reward=True, noise=0)
    session = client.session(name, **star.settings)
    session.learn_many(**star.steps(2000))
    show(page, server, name)
    expect(page.locator("#curve dt")).to_have_text(["Projected error", "TD error"])
    projected = session.describe()["diagnostics"]["projected_error"]
    assert number(fact(page, "Projected error")) == pytest.approx(projected, rel=1e-3)
    expect(page.locator("#curve-note")).to_contain_text("Off-policy there is no return error")
    expect(fact(page, "Largest rho")).to_have_text("7")


def test_names_that_look_like_markup_stay_text(page, server, client, name):
    names = [
        "<img src=x onerror=alert(1)>",
        "</span><script>alert(1)</script>",
        '"><b>&amp;#?=%',
        "__proto__",
        "é 温度",
    ]
    predictions = [{"name": each} for each in names]
    session = client.session(name, algorithm="td", alpha=1, gamma=0, features=names, predictions=predictions)
    session.learn([5, 4, 3, 2, 1], 1, terminated=True)
    show(page, server, name)
    expect(page.locator(".prediction a")).to_have_text(names)
    page.locator(".prediction a").nth(2).click()
    page.locator(".prediction input").first.check()
    expect(page.locator("#chosen-name")).to_have_text(names[2])
    expect(page.locator("#compared dt")).to_have_text(names[:1])
    expect(page.locator(".weight .name")).to_have_text(names)
    expect(page.locator("#detail :is(img, script, b)")).to_have_count(0)

    page.goto(f"{server.url}/#<b>../../healthz")
    expect(page.locator("#problem")).to_contain_text("Cannot show")
    expect(page.locator("#problem *")).to_have_count(0)


def test_extreme_numbers_and_unnamed_features_are_drawn(page, server, client, name):
    rewards = {"zero": 0, "tiny": 1e-40, "huge": -1e40}
    predictions = [{"name": each} for each in rewards]
    session = client.session(name, algorithm="td", alpha=1, gamma=0, features=2, index_base=1, predictions=predictions)
    session.learn([0, 1], list(rewards.values()), terminated=True)
    show(page, server, name)
    for prediction, reward in rewards.items():
        page.get_by_role("link", name=prediction, exact=True).click()
        expect(page.locator("#chosen-name")).to_have_text(prediction)
        expect(page.locator("[aria-busy=true]:visible")).to_have_count(0)
        expect(page.locator(".weight .name")).to_have_text(["feature 2"] if reward else [])
        assert number(fact(page, "TD error")) == abs(reward)
        assert not re.search("NaN|Infinity|undefined|>null", page.locator("#detail").inner_html())
