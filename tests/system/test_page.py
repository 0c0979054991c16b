"""The node's page in a real browser. The tests share one tab and one engine, so the lasting fault comes late."""

import re
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from dcgmi_py import types
from tests.harness import Engine, needs, until

pytestmark = needs("chromium")
expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    engine = Engine(tmp_path_factory.mktemp("page"), preset="h100")
    try:
        until(engine.start().reporting, list(range(8)))
        yield engine
    finally:
        engine.kill()
    assert "Traceback" not in engine.log, engine.log


@pytest.fixture(scope="module")
def tab(node):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        tab = browser.new_page()
        tab.problems, tab.requests = [], []
        tab.on("pageerror", lambda error: tab.problems.append(error))
        tab.on("console", lambda line: re.search("Security Policy|Trusted", line.text) and tab.problems.append(line))
        tab.on("request", lambda request: tab.requests.append((request.method, request.url)))
        tab.goto(f"http://{node.address}/")
        yield tab
        browser.close()


@pytest.fixture
def page(tab, node):
    """Whatever the test does, the page must raise no error, and only read, and only from its engine."""
    yield tab
    assert tab.problems == []
    assert {(method, url.split("/")[2]) for method, url in tab.requests} == {("GET", node.address)}


def gpu(page, number):
    return page.get_by_role("group", name=f"GPU {number}", exact=True)


def test_it_serves_its_own_files_alone_under_a_strict_policy(node):
    policy = node.http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    for name in ("missing.js", "..%2Fmain.py"):
        assert node.http.get(f"/page/{name}").json()["code"] == "unknown_route"


def test_it_draws_the_node_with_live_values_and_says_that_it_is_simulated(page):
    expect(page.get_by_role("banner")).to_contain_text("Simulated")
    expect(gpu(page, 0)).to_contain_text(re.compile(r"\d+ °C"))
    expect(page.locator(".box")).to_have_count(4 + 8 + 8)
    expect(page.locator(".count")).to_have_text(["18/18"] * 8)
    expect(page.locator(".pcie")).to_have_count(8 * 2)


def test_it_outlives_a_detach_and_a_restart_and_keeps_no_verdict_meanwhile(page, node):
    verdict = page.get_by_role("status")
    expect(verdict).to_contain_text("Healthy")
    expect(gpu(page, 0)).to_contain_text("°C")
    node.send("POST", "/v1/driver/detach").raise_for_status()
    expect(verdict).to_contain_text(re.compile("driver detached", re.I))
    expect(gpu(page, 0)).not_to_contain_text("°C")
    node.send("POST", "/v1/driver/attach").raise_for_status()
    expect(verdict).to_contain_text("Healthy")
    node.process.send_signal(signal.SIGSTOP)  # Unlike a dead engine, a frozen one refuses no connection.
    expect(verdict).to_contain_text("No answer from the engine")
    expect(page).to_have_title(re.compile("No answer"))
    expect(page.locator("#answers")).to_have_class("stale")
    node.restart()
    expect(verdict).to_contain_text("Healthy")
    expect(gpu(page, 0)).to_contain_text("°C")


def test_the_verdict_says_that_a_lost_gpu_is_acknowledged(page, node):
    headline = page.get_by_role("status").get_by_role("heading")
    node.machine.set_fault(5, "lost")
    expect(headline).to_have_text("Failure")
    node.client.acknowledge("5:no_answer", "the card is on order")
    expect(headline).to_have_text("Healthy, with 1 acknowledged incident")
    expect(page).to_have_title(re.compile("1 acknowledged incident"))
    expect(page.get_by_role("status")).to_contain_text("GPUs that answer: 7 of 8")
    node.machine.heal(5)
    expect(headline).to_have_text("Healthy")


def test_a_missing_value_is_a_gap(page):
    lines = """async (values) => {
        const { chart } = await import("./page/chart.js");
        const samples = values.map(([time, value]) => ({ time, value }));
        return chart(samples, { start: 0, end: 20, high: 9, gap: 5 }).querySelectorAll(".line").length;
    }"""
    assert page.evaluate(lines, [[0, 1], [1, 0], [2, 1]]) == 1
    assert page.evaluate(lines, [[0, 1], [1, None], [2, 1]]) == 2
    assert page.evaluate(lines, [[0, 1], [10, 1]]) == 2


def test_it_counts_processes_and_keeps_names_as_text(page, node):
    def rename(route):
        route.fulfill(json=node.client.node() | {"hostname": MARKUP})

    with node.machine.job(3), page.route("**/v1/node", rename):
        expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
        expect(page.locator("#users")).to_contain_text("GPU 31 process")
        expect(page.locator("#users")).to_contain_text("Names are hidden")


def test_it_shows_the_names_that_the_engine_gives(page, node):
    def answer_as_to_an_admin(route):
        [gpu, *_] = node.client.processes()
        process = {"pid": 7, "user": "someone", "program": MARKUP, "job": "12"}
        route.fulfill(json=[gpu | {"count": 1, "processes": [process], "allocations": [{"pod": "llm-0"}]}])

    with page.route("**/v1/processes", answer_as_to_an_admin):
        expect(page.locator("#users")).to_contain_text(
            f"user someone, program {MARKUP}, job 12 · allocated (pod llm-0)"
        )
        expect(page.locator("#users")).not_to_contain_text("Names are hidden")


def test_it_shows_a_repair_that_needs_a_person(page):
    step = types.RepairStep(name="drain", state="done", note=MARKUP, started=1, ended=2)
    repair = types.Repair(
        id=7, state="failed", dry_run=False, summary="the reset failed", reason="", needs_person="service",
        holds_node=True, isolated_gpus=[], diagnostic=None, started=1, ended=2, incidents=[], steps=[step],
    )  # fmt: skip
    with page.route("**/v1/repairs", lambda route: route.fulfill(json=[repair])):
        expect(page.locator("#repairs")).to_contain_text(re.compile("Repair 7.*needs a person.*holds the node"))
        page.get_by_text("Steps").press("Enter")
        expect(page.get_by_text(f"drain: done ({MARKUP})")).to_be_visible()


def test_a_fault_has_its_advice_and_a_recording_that_the_keyboard_opens(page, node):
    node.machine.raise_xid(2, 79)
    expect(page.get_by_role("status")).to_contain_text("Failure")
    expect(page.locator(".incident").first).to_contain_text("What to do")
    expect(page.get_by_role("img", name=re.compile("^gpu:2: (failure|lost)"))).to_be_visible()
    expect(page.locator("#timeline li:has(a)", has_text="XID 79")).to_have_count(1)
    expect(page.locator("#timeline li:has(.failure)", has_text="XID 79")).to_have_count(1)
    link = page.get_by_role("link", name="Open the recording").first
    link.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("GPU 2")
    expect(page.get_by_role("dialog").locator(".line").first).to_be_attached()
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.locator("#timeline a:focus")).to_have_count(1)


def test_it_fits_a_phone_and_follows_the_dark(page):
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate(background) != light
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
