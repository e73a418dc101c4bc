"""The dashboard in headless Chromium, mounted under a prefix, against a live fleet."""

import shutil
import socket
import threading

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount

import paceq
from paceq.inspection import Inspector
from paceq_dashboard import create_app
from servers import wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        yield browser
        browser.close()


@pytest.fixture
def page(browser, broker):
    """Fails the test on any script error, breach of the content policy, or request outside the prefix."""
    app = Starlette(routes=[Mount("/ops/queue", create_app(broker, password="secret"))])
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        root = f"http://127.0.0.1:{listener.getsockname()[1]}/ops/queue/"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        page = browser.new_page(base_url=root, http_credentials={"username": "", "password": "secret"})
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(root) or problems.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept())
        yield page
        page.close()
        server.should_exit = True
        thread.join()
    assert not problems


def press(page, button, notice):
    """By keyboard."""
    page.get_by_role("button", name=button, exact=True).press("Enter")
    expect(page.locator("#notice")).to_contain_text(notice)


def follow(page, link, heading):
    page.get_by_role("link", name=link, exact=True).first.press("Enter")
    expect(page.locator("h1")).to_contain_text(heading)
    page.wait_for_load_state()  # the heading can be there before the style sheet
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_queues_and_batches(page, broker):
    @paceq.job(actor_name="invert", max_retries=0)
    def invert(number):
        return 1 / number

    batch = invert.submit([0, 1, 2], name="eu/january")
    page.goto("")
    expect(page.locator("#batches")).to_contain_text("no worker is running")
    press(page, "Pause queue default", "Paused queue default.")
    with paceq.Worker(concurrency=2):
        press(page, "Cancel batch eu/january", "Cancelled 3 items")
        assert batch.status().state == "cancelled"
        press(page, "Retry batch eu/january", "Queued 3 items")
        expect(page.locator("#batches")).to_contain_text("queue 'default' is paused")
        press(page, "Resume queue default", "Resumed queue default.")
        batch.wait()

        page.set_viewport_size({"width": 360, "height": 700})
        follow(page, "Workers", "Workers")
        expect(page.locator("tbody")).to_contain_text("of 2 busy")
    follow(page, "Batches", "Batches")
    expect(page.locator("tbody")).to_contain_text("2 of 3, 1 failed")
    follow(page, "eu/january", "Batch eu/january")
    page.locator("summary").press("Enter")
    expect(page.locator("pre")).to_be_visible()
    expect(page.locator("pre")).to_contain_text("return 1 / number")
    press(page, "Delete batch eu/january", "Deleted batch eu/january.")
    with pytest.raises(paceq.NotFound):
        batch.status()


def test_limits_and_live_updates(page, broker):
    tenant = paceq.Limit("tenant", concurrency=2, key=lambda name: name)

    @paceq.job(actor_name="greet", limits=[tenant])
    def greet(name):
        return name

    def limit():
        return next(each for each in Inspector(broker).limits() if each.name == "tenant")

    with paceq.Worker(concurrency=2):
        wait_until(Inspector(broker).limits)
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto("limits")
        press(page, "Pause limit tenant", "Paused limit tenant.")
        follow(page, "tenant", "Limit tenant paused")

        # A section appears above the form while someone types in it.
        page.get_by_label("Rate", exact=True).press_sequentially("30/")
        message = greet.send("acme")
        expect(page.locator("#why")).to_contain_text("limit 'tenant' is paused")
        page.keyboard.type("min\n")
        expect(page.locator("#bounds")).to_contain_text("30/min")
        assert limit().bounds.rate == "30/min"

        press(page, "Reset limit tenant", "Reset limit tenant.")
        assert limit().bounds.rate is None
        page.get_by_label("Key", exact=True).fill("acme")
        page.get_by_label("Concurrency", exact=True).fill("9")
        press(page, "Set", "Set key 'acme'")
        assert limit().key_overrides["acme"].concurrency == 9
        page.get_by_label("Key", exact=True).fill("acme")
        press(page, "Pause key", "Paused key 'acme'")
        press(page, "Resume limit tenant", "Resumed limit tenant.")
        expect(page.locator("#why")).to_contain_text("key 'acme' of limit 'tenant' is paused")
        press(page, "Reset key acme", "Reset key 'acme'")
        press(page, "Resume key acme", "Resumed key 'acme'")
        assert message.get_result(block=True, timeout=60_000) == "acme"
        assert not limit().key_overrides


def test_failures_and_single_jobs(page, broker):
    @paceq.job(actor_name="check", max_retries=0)
    def check(number):
        raise ValueError(f"order {number} is empty")

    def fail_all():
        with paceq.Worker(concurrency=1):
            broker.join("default")

    first, second, *others = (check.send(number).message_id for number in range(4))
    fail_all()
    page.goto("failures")
    expect(page.locator("summary")).to_contain_text("4 \N{MULTIPLICATION SIGN} ValueError")
    press(page, f"Delete job {first}", "Deleted job")
    press(page, f"Retry job {second}", "Queued job")
    press(page, "Retry all failed jobs", "Queued 2 failed jobs.")
    assert [paceq.status(id).state for id in (second, *others)] == ["waiting"] * 3

    follow(page, "Jobs", "Jobs")
    page.get_by_role("textbox").fill(second)
    page.keyboard.press("Enter")
    expect(page.locator("#why")).to_contain_text("no worker is running")
    press(page, f"Cancel job {second}", "Cancelled job")
    assert paceq.status(second).state == "cancelled"

    fail_all()
    follow(page, "check", "Job check")
    expect(page.get_by_role("img", name="Per second")).to_be_visible()
    follow(page, "Its failures", "Failures of check")
    press(page, "Delete all failed jobs of check", "Deleted 2 failed jobs.")
    assert not Inspector(broker).failed().jobs
