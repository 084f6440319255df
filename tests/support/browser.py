"""Headless Chromium that can reach loopback and nothing else."""

import contextlib
import importlib.util
import shutil

from tests.support.needs import require

_PREFERENCES = """
if (location.protocol == "http:") {
    localStorage.setItem("mlflow.workflowType_v1", '"machine_learning"');
    localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
}
"""


@contextlib.contextmanager
def open_page(width=1400, height=1000):
    chromium = require(shutil.which("chromium") or shutil.which("chromium-browser"), "chromium on PATH")
    require(importlib.util.find_spec("playwright"), "playwright")
    from playwright.sync_api import sync_playwright

    arguments = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=arguments)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.route("**/mlflow/assistant/**", lambda route: route.abort())  # the server would look for model providers
        page.add_init_script(_PREFERENCES)
        page.set_default_timeout(60_000)
        yield page
        browser.close()
