"""A real browser, for the pages that commands write."""

import shutil

import pytest
from playwright.sync_api import Error


def chromium(playwright):
    try:
        return playwright.chromium.launch(executable_path=shutil.which("chromium"))
    except Error:
        pytest.skip("needs Chromium: install it, or run `playwright install chromium`")
