"""A query parameter that a call does not take must not widen what the call changes."""

import pytest

SETTINGS = {"features": 1, "gamma": 0.5, "algorithm": "td", "alpha": 0.5, "predictions": [{"name": "a"}, {"name": "b"}]}


@pytest.mark.parametrize(
    ("method", "route"), [("PATCH", "?predictions=a"), ("POST", "/reset?prediction=a"), ("DELETE", "?prediction=a")]
)
def test_an_unknown_parameter_is_refused_and_changes_nothing(server, name, method, route):
    path = f"/v1/sessions/{name}"
    server.http.put(path, json=SETTINGS).raise_for_status()
    server.http.post(f"{path}/transitions", json={"phi": [1], "reward": 1, "terminated": True}).raise_for_status()
    before = server.http.get(path).json()
    refusal = server.http.request(method, path + route, json={"alpha": 0.1}).json()
    assert (refusal["code"], refusal["field"]) == ("bad_parameter", route.partition("?")[2].removesuffix("=a"))
    assert server.http.get(path).json() == before
    assert server.http.patch(f"{path}?prediction=a", json={"alpha": 0.1}).status_code == 200
