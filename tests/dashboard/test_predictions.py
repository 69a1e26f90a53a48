"""Sessions with many predictions, and with signals."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.pages import fact, number, refresh, show


def test_any_of_thousands_of_predictions_is_found_chosen_and_compared(page, server, client, name):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(101, 2))
    rewards = rows[:-1, :1] * np.arange(1, 2001)
    rewards[:, 1234] = rng.normal(size=100)  # which no feature foretells
    predictions = [{"name": f"sensor {n}"} for n in range(2000)]
    session = client.session(name, algorithm="lstd", features=2, gamma=0, predictions=predictions)
    session.learn_many(rows[:-1], rewards, rows[1:])
    show(page, server, name)
    expect(page.locator("#prediction-count")).to_contain_text("8 of 2,000")
    page.locator("#more-predictions").click()
    expect(page.locator(".prediction")).to_have_count(108)
    page.get_by_label("Order of predictions").select_option("worst")
    expect(page.locator(".prediction a").first).to_have_text("sensor 1234")
    page.get_by_label("Compare sensor 1234").check()
    page.get_by_label("Find a prediction").fill("OR 1999")
    page.get_by_label("Compare sensor 1999").check()
    page.get_by_role("link", name="sensor 1999").click()

    page.reload()  # the address holds it all
    expect(page.locator("#chosen-name")).to_have_text("sensor 1999")
    expect(page.locator(".weight .value").first).to_have_text("2000")
    expect(page.locator("#compared dt")).to_have_text(["sensor 1234", "sensor 1999"])
    figures = session.history(prediction="sensor 1234")["points"][-1]
    shown = fact(page, "sensor 1234", "#compared")
    assert number(shown) == pytest.approx(figures["return_rmse"] / figures["baseline_rmse"], rel=1e-3)
    page.get_by_label("Error to compare").select_option("td_rmse")
    assert number(shown) == pytest.approx(figures["td_rmse"], rel=1e-3)
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("#comparison")).to_be_hidden()


def test_a_signal_shows_its_readings_with_their_predictions_and_what_came(page, server, client, name):
    wave = 101_325 + np.sin(np.arange(610) / 9)
    readings = np.column_stack([wave, -wave])
    readings[597, 0] = np.nan
    session = client.session(name, signals=["pressure", "other"], targets=["pressure"], horizons=[1, 10])
    predicted = session.observe_many(readings[:600])[:, 0]
    show(page, server, name)
    expect(page.locator(".session .progress")).to_have_text("2 signals · 599 steps")
    expect(page.locator(".prediction a")).to_have_text(["pressure@1", "pressure@10"])
    expect(fact(page, "What then came")).to_have_text("not known")
    ticks = page.locator("#readings text.end").all_text_contents()
    assert len(set(ticks)) == len(ticks) > 2

    chart = page.locator("#readings svg")
    chart.press("ArrowLeft")
    shown = [number(fact(page, label)) for label in ("Reading", "Prediction", "What then came")]
    assert shown == pytest.approx([wave[598], predicted[598], wave[599]], abs=0.01)
    session.observe_many(readings[600:])
    refresh(page)
    expect(page.locator("#curve figcaption")).to_contain_text("at 609 steps")
    chart.press("ArrowLeft")
    expect(page.locator("#readings figcaption")).to_contain_text("2 readings ago · paused")
    expect(fact(page, "Reading")).to_have_text("none")
    chart.press("Escape")
    assert number(fact(page, "Reading")) == pytest.approx(wave[-1], abs=0.01)
