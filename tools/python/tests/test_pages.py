"""The HTML pages, in headless Chromium. FLA_VERIFY_SCREENSHOTS names a folder to keep pictures of them in."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
from program import HOSTILE, RECORDED, hostile_folder, report_of, run

safetensors = pytest.importorskip("safetensors.torch", exc_type=ImportError)
playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")


@pytest.fixture(scope="module")
def page():
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM)
        context = browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"])
        yield context.new_page()
        browser.close()


def contrast(a, b):
    def luminance(colour):
        channels = (int(part) / 255 for part in colour[colour.index("(") + 1 : -1].split(","))
        return sum(weight * c**2.2 for weight, c in zip((0.2126, 0.7152, 0.0722), channels, strict=True))

    dark, light = sorted(map(luminance, (a, b)))
    return (light + 0.05) / (dark + 0.05)


@pytest.fixture
def show(page, tmp_path, request):
    """Runs a command, opens its page, and checks what must hold of every page."""

    def show(*arguments, code):
        path = tmp_path / "page.html"
        finished = run(*arguments, "--html", path, cwd=tmp_path)
        assert finished.returncode == code, finished.stdout + finished.stderr
        assert path.stat().st_size < 2 << 20
        page.goto(path.as_uri())
        assert page.evaluate("performance.getEntriesByType('resource').length") == 0
        assert page.locator("[src], [href]").count() == 0
        assert not page.evaluate(
            "[...document.querySelectorAll('path')].some(p => /nan|inf/i.test(p.getAttribute('d')))"
        )

        backgrounds = set()
        for scheme, width in (("dark", 1100), ("light", 400), ("light", 1100)):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            background = page.locator("header").evaluate("e => getComputedStyle(e).backgroundColor")
            backgrounds.add(background)
            for colour in page.locator("h1, h1 span, header p").evaluate_all(
                "all => all.map(e => getComputedStyle(e).color)"
            ):
                assert contrast(colour, background) > 4.5
            if folder := os.environ.get("FLA_VERIFY_SCREENSHOTS"):
                page.screenshot(
                    path=Path(folder) / f"{request.node.name}-{scheme}-{width}.png", full_page=True
                )
        assert len(backgrounds) == 2
        return page.locator("main > :first-child h1").inner_text()

    return show


def test_a_failure_leads_with_its_verdict_and_a_line_to_copy(show, page):
    path = RECORDED / "fail/path-k64-v32-t600.safetensors"
    assert show("compare", path, code=1) == "FAIL 1 case failed"
    figure = page.locator("figure").first
    assert figure.locator("figcaption").inner_text().startswith("dv fail")
    assert figure.locator(".level4").is_visible()
    assert figure.locator(".chunk-edge").get_attribute("d").count("M") == 600 // 64
    page.get_by_role("button", name="Copy").click()
    playwright.expect(page.get_by_role("button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == f"fla-verify compare {path}"


def test_a_pass_shows_its_strength_its_sequences_and_what_it_ran_on(show, page):
    case = "kda lengths=70,130,1,99 H=2 HV=4 K=16 V=16"
    assert show("check", "--impl", "cpu", "--case", case, code=0) == "PASS 1 case passed"
    assert page.locator("svg .level3, svg .level4, svg .level5, svg .level6").count() == 0
    assert page.locator(".sequence-edge").first.get_attribute("d").count("M") >= 2
    text = page.inner_text("main")
    assert all(
        word in text
        for word in ("zeroed rows caught", "K = V = 16", "cpu on the CPU", run("--version").stdout.split()[1])
    )


def test_a_sequence_of_65536_tokens(show, page, tmp_path):
    path = tmp_path / "simple_gla-000.safetensors"
    run("export", "--out", tmp_path, "--forward-only", "--case", "simple_gla T=65536 H=2 HV=2 K=2 V=2")
    run("run", path, "-o", path, "--impl", "oracle")
    tensors = safetensors.load_file(path)
    tensors["o"][0, 40_000, 1] = float("nan")
    safetensors.save_file(tensors, path)
    assert show("compare", path, "--op", "simple_gla", code=1).startswith("FAIL")
    figure = page.locator("figure").first
    spot, whole = figure.locator(".level6").first.bounding_box(), figure.locator(".limit").bounding_box()
    assert spot["width"] >= 1
    assert (spot["x"] - whole["x"]) / whole["width"] == pytest.approx(40_000 / 65_536, abs=0.01)


def test_ten_thousand_cases(show, page, tmp_path):
    """A short run's cases, repeated under other seeds and ratios, stand for a long one's."""
    flags = ("--impl", "cpu", "--cases", "8", "--seed", "1", "--no-memory", "--set", "K=8", "--set", "V=8")
    report = report_of(tmp_path, "fuzz", "simple_gla", *flags)
    seeded = random.Random(1)
    for index in range(len(report["cases"]), 10_000):
        ratio = 12 * (1 + seeded.random()) if index % 500 == 0 else min(seeded.lognormvariate(-1.7, 0.4), 1)
        status = "fail" if ratio > 1 else "pass"
        tensor = {"name": "o", "status": status, "ratio": ratio, "rows": 64}
        case = {
            "case": f"simple_gla seed={index}",
            "op": "simple_gla",
            "variant": report["cases"][0].get("variant", ""),
        }
        report["cases"].append(
            {**case, "index": index, "status": status, "tensors": [tensor], "signature": "o"}
        )
    report["settings"]["cases"] = "10000"
    (tmp_path / "long.json").write_text(json.dumps(report))

    assert show("merge", "long.json", code=1) == "FAIL 19 of 10,000 cases failed, with 1 distinct fault"
    assert page.get_by_role("img", name="cases by their largest error over its limit").is_visible()
    assert page.locator(".features span").count() > 10
    assert page.evaluate("document.documentElement.scrollHeight") < 5000


def test_a_diagnosis(show, page):
    path = RECORDED / "fail/oja-chunk-steep-40.safetensors"
    assert show("diagnose", path, code=1) == "DIAGNOSIS the kernel is wrong"
    assert "Norm of the exact state" in page.locator(".plots figcaption").all_inner_texts()


def test_the_gradient_report(show, page):
    assert show("gradcheck", "--impl", "cpu", "--case", "gla T=20 K=4 V=4", code=0).startswith("PASS")
    assert page.locator("section", has_text="Gradients of gla").locator("td.pass").count() > 5


def test_names_stay_text(show, page, tmp_path):
    show("compare", hostile_folder(tmp_path) / "dumps", "--op", "delta_rule", code=1)
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert page.inner_text("main").count(HOSTILE) >= 2
