"""A session's settings as brief listings show them."""

from typing import Any

_COUNTED = ("features", "theta0", "centers", "predictions", "signals", "targets")


def brief_config(config: dict[str, Any]) -> dict[str, Any]:
    """Each list that may be long gives way to its length."""
    brief = {
        name: len(value) if name in _COUNTED and isinstance(value, list) else value for name, value in config.items()
    }
    if "encoder" in brief:
        brief["encoder"] = [brief_config(block) for block in config["encoder"]]
    return brief
