"""The page, in a real browser."""

import shutil

import pytest

from tests.tracing.reports import report, simulate

HOST = '<img src=x onerror="document.title=1">'
LABEL = "</h1></title></svg><script>document.title=2</script> &amp; é"


@pytest.fixture
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


def test_it_draws_everything_and_names_stay_text(browser, tmp_path):
    (folder := tmp_path / "traces").mkdir()
    simulate(folder, host=HOST, label=LABEL)
    (folder / "<b>bold").write_text("notes")
    target = tmp_path / "page.html"
    assert report(folder, "--html", target)[0] == 0

    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(target.as_uri())
    assert requests == [target.as_uri()] and page.title() == "deep-ep report"
    assert page.locator("h1").inner_text().startswith(f"{LABEL}: 4 ranks on {HOST}, cuda backend")
    assert "left out <b>bold: " in page.locator(".warning").inner_text()
    assert page.locator("script, img, .warning b").count() == 0

    assert page.locator(".timeline .dispatch").count() == 4 * 18
    cells = page.locator(".heat-map rect").all()
    darkest = [cell.text_content() for cell in cells if float(cell.evaluate("c => getComputedStyle(c).opacity")) > 0.9]
    assert len(cells) == 16 and darkest == [f"rank {rank} waits 667 us for rank 2" for rank in (0, 1, 3)]
    for part in (".timeline .waiting >> nth=0", ".latency path"):
        assert page.locator(part).is_visible()
    assert page.locator(".latency path").bounding_box()["width"] > 700
