"""The advice for a diverged session is followed to the letter, and must cure it."""

import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect

from tdserve_client.simulators import Chain, Star
from tests.dashboard.pages import fact, shell_environment, show


def follow_advice(page, reason):
    expect(page.locator("#advice")).to_contain_text(reason)
    typed = page.locator("#advice-command").inner_text()
    subprocess.run(["sh", "-e"], input=typed.encode(), env=shell_environment(), check=True, capture_output=True)


def test_on_bairds_star_it_is_the_default_algorithm(page, server, client, name):
    star = Star(target="solid")
    transitions = star.steps(10_000)
    client.session(name, algorithm="td", alpha=0.1, **star.settings).learn_many(**transitions)
    show(page, server, name)
    expect(fact(page, "TD error")).to_have_text("over 1e100")
    expect(page.locator("#curve text.mark")).to_have_text("off the scale")
    (line,) = page.locator("#curve .line").all()
    heights = [float(corner.split(",")[1]) for corner in line.get_attribute("d").split("L")[1:]]
    assert heights[-1] < heights[-5] - 1  # it ends rising, not flat at the server's cap

    follow_advice(page, "off-policy")
    cured = client.session(f"{name}-auto", **star.settings)
    assert cured.steps == 0 and cured.config["theta0"][6] == 10
    cured.learn_many(**transitions)
    assert star.rmsve(cured.weights().to_dense()) < 0.01


@pytest.mark.parametrize("prediction", [None, "it's $(bold) & more"])
def test_on_policy_it_is_automatic_steps(page, server, client, name, prediction):
    chain = Chain()
    transitions = chain.steps(3000)
    bold = {"algorithm": "td", "alpha": 0.75}
    settings = {"predictions": [{"name": "fine"}, {"name": prediction, **bold}]} if prediction else bold
    session = client.session(name, **chain.settings, **settings)
    session.learn_many(**transitions)
    show(page, server, name)
    follow_advice(page, "the given steps are too large")
    assert session.describe()["steps"] == 0
    session.learn_many(**transitions)
    assert chain.rmsve(session.weights(prediction=prediction).to_dense()) < 0.2


def test_policies_that_diverged_stay_apart_and_long_settings_fit_the_shell(page, server, client, name):
    star = Star(target="solid", noise=600)
    features = [f"{each} isn't `short` {'é' * 200}" for each in star.feature_names]
    predictions = [{"name": "solid", "alpha": 0.01}, {"name": "behaviour", "alpha": 0.1}]
    transitions = star.steps(1000)
    transitions["rho"] = np.column_stack([transitions["rho"], np.ones(1000)])
    settings = star.settings | {"algorithm": "td", "features": features, "predictions": predictions}
    client.session(name, **settings).learn_many(**transitions)
    show(page, server, name)
    expect(page.locator("#prediction-count")).to_contain_text("2 diverged")
    follow_advice(page, "off-policy")
    cured = client.session(f"{name}-auto")
    assert (cured.config["features"], cured.config["algorithm"]) == (features, "blended-lstd")
    assert cured.learn_many(**{field: column[:5] for field, column in transitions.items()}).applied == 5
