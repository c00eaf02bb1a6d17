"""Tests the commands that print reports, the pages in a browser, and the snippet for several platforms."""

import shutil
from pathlib import Path

import pytest
from helpers import FIXTURES, cli, linux_only, run_pasted
from recorded_results import LINUX, MAC, NASTY, compared, nasty, recommending

from loadertune.report import files, page
from loadertune.results import Settings


@linux_only
@pytest.mark.long
def test_a_platforms_remedies_reach_spawned_workers(tmp_path):
    spawning = recommending(LINUX, Settings(1, "spawn", remedies=("by-value", "private-descriptors")))
    body = "print([b.is_shared() for b in torch.utils.data.DataLoader([1], **loader_kwargs)])"
    assert run_pasted(compared(linux=spawning, mac=MAC).snippet, body, tmp_path) == "[False]"


def test_compare_prints_only_the_snippet_and_imports_no_torch(tmp_path):
    paths = FIXTURES / "result-1.json", FIXTURES / "result-1-like-macos.json"
    done = cli("compare", *paths, "--html", tmp_path / "both.html", PYTHONPROFILEIMPORTTIME="1")
    assert done.stdout == compared(a=LINUX, b=MAC).snippet
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "torch" not in imported
    assert (tmp_path / "both.html").read_text(encoding="utf-8").count("<svg") == 4


def test_the_page_never_overwrites_the_result(tmp_path):
    path = shutil.copy(FIXTURES / "result-1.json", tmp_path)
    assert cli("show", path, "--html", path).returncode == 2
    assert files.load(Path(path)) == LINUX


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_pages_in_a_browser_load_nothing_fit_follow_the_theme_and_copy_the_snippet(tmp_path):
    from playwright.sync_api import expect, sync_playwright

    comparison = compared(linux=LINUX, **{NASTY: nasty()})
    pages = [
        (page.of_result(nasty()), MAC.recommendation.snippet),
        (page.of_comparison(comparison), comparison.snippet),
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for html, snippet in pages:
            (tmp_path / "page.html").write_text(html, encoding="utf-8")
            text_colours = set()
            for width, scheme in ((1200, "light"), (360, "dark")):
                tab = browser.new_page(
                    viewport={"width": width, "height": 800},
                    color_scheme=scheme,
                    permissions=["clipboard-read", "clipboard-write"],
                )
                requests = []
                tab.on("request", lambda request, seen=requests: seen.append(request.url))
                tab.goto((tmp_path / "page.html").as_uri())
                assert len(requests) == 1  # The page loads nothing besides itself.
                assert tab.locator("img").count() == 0
                assert "<img src=x" in tab.locator("h1").inner_text()
                assert tab.evaluate("document.documentElement.scrollWidth") <= width
                text_colours.add(
                    tab.locator("svg text").first.evaluate("text => getComputedStyle(text).fill")
                )
                tab.click("button")
                expect(tab.locator("button")).to_have_text("Copied")
                assert tab.evaluate("navigator.clipboard.readText()") == snippet
            assert len(text_colours) == 2
        browser.close()
