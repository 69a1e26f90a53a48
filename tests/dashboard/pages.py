"""What the dashboard's tests do with a page."""

import os
import sys
from pathlib import Path

from playwright.sync_api import expect

from tests.servers import clean_environment

PHONE, TABLET, DESKTOP = ({"width": width, "height": 800} for width in (360, 800, 1400))


def show(page, server, name):
    page.goto(f"{server.url}/#{name}")
    page.get_by_label("Find a session").fill(name)
    expect(page.locator("#name")).to_have_text(name)


def refresh(page):
    """Skip the wait for the next listing."""
    page.clock.fast_forward(1000)


def fact(page, label, within="#detail"):
    return page.locator(f"{within} dt:text-is('{label}') + dd")


def number(locator):
    return float(locator.inner_text())


def shell_environment(**extra):
    return clean_environment(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}", **extra)
