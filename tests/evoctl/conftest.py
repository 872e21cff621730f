import subprocess
from contextlib import ExitStack

import pytest
from playwright.sync_api import sync_playwright

from tests import support
from tests.evoctl.browsing import CHROMIUM, OFFLINE


@pytest.fixture(scope="module")
def browser():
    support.need(CHROMIUM, "Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def page(browser):
    """A tab that must end without a script error, having asked nothing of another host."""
    errors, requests = [], []
    with browser.new_context(viewport={"width": 1400, "height": 1000}) as context:
        context.set_default_timeout(120_000)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda note: note.type == "error" and errors.append(note.text))
        page.on("request", lambda request: requests.append(request.url))
        yield page
    assert not [error for error in errors if "Failed to load resource" not in str(error)]
    assert all(url.startswith(("http://127.0.0.1:", "file:", "data:")) for url in requests)


@pytest.fixture
def serving():
    """Starts `evoctl serve`, and returns its URL. `processes` has those started."""
    with ExitStack() as stack:

        def start(*arguments, env=None):
            command = [*support.EVOCTL, "serve", "--port", "0", *map(str, arguments)]
            server = subprocess.Popen(
                command, stderr=subprocess.PIPE, text=True, env=support.environment(env)
            )
            stack.enter_context(server)
            stack.callback(server.kill)
            start.processes.append(server)
            line = server.stderr.readline()
            assert line.startswith("Serving on "), line + server.stderr.read()
            return line.split()[-1]

        start.processes = []
        yield start
