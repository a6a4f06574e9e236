"""The dashboard in Chromium, as the binary serves it. `.ci/ui` runs this."""

import json
import re

from playwright.sync_api import expect
from steps import ENGINES, TEAM, ask, cell, confirm, go, press, row, sign_in, visit

HOSTILE = "<img src=x onerror=alert(1)><b>&amp;'\"\\n/?#%" + "W" * 80


def test_the_admin_key_is_asked_for_and_kept_only_in_the_tab(page, serve):
    gateway = serve(TEAM)
    page.goto(f"{gateway.url}/ui/")
    sign_in(page, "search")
    expect(page.get_by_role("alert")).to_have_text("The gateway did not accept that key.")
    expect(page.get_by_role("navigation")).to_be_hidden()
    sign_in(page, "admin")
    expect(row(page, "old")).to_be_visible()
    page.reload()
    expect(row(page, "old")).to_be_visible()
    assert page.context.storage_state() == {"cookies": [], "origins": []}
    assert "admin" not in page.url
    press(page, "Sign out")
    expect(page.get_by_label("Admin key")).to_be_focused()
    assert page.evaluate("() => sessionStorage.length") == 0


def test_a_local_gateway_needs_no_key_and_says_what_it_lacks(page, serve):
    gateway = serve(ENGINES + 'models.chat.backends = ["old"]')
    page.goto(f"{gateway.url}/ui")
    expect(page.get_by_text("No model has a shadow or a canary")).to_be_visible()
    expect(page.get_by_role("button", name="Sign out")).to_be_hidden()
    for name, text in ("Tenants", "all callers count as"), ("Keys", "No key has been"), ("Requests", "No request is"):
        go(page, name)
        expect(page.get_by_text(text)).to_be_visible()


def test_backends_show_their_health_and_load_and_can_be_drained(page, serve, old, new):
    gateway = serve(TEAM)
    with gateway.open("search", "hold", stream=True):
        visit(page, gateway, "overview")
        expect(cell(row(page, "old"), "In flight")).to_have_text("1 of 4")
    expect(cell(row(page, "old"), "Health")).to_have_text("Healthy")

    press(row(page, "old"), "Drain")
    page.keyboard.press("Escape")
    assert (gateway.chat("search"), len(old.requests), len(new.requests)) == (200, 2, 0)
    confirm(page, row(page, "old"), "Drain")
    expect(cell(row(page, "old"), "Health")).to_have_text("Drained")
    assert (gateway.chat("search"), len(old.requests), len(new.requests)) == (200, 2, 1)

    new.is_up = False
    expect(page.get_by_role("button", name="Resume old")).to_be_focused()
    page.keyboard.press("Enter")
    expect(cell(row(page, "old"), "Health")).to_have_text("Healthy")
    expect(cell(row(page, "new"), "Health")).to_contain_text("Down")


def test_the_plots_follow_the_traffic_of_the_chosen_backend(page, serve):
    gateway = serve(TEAM)
    visit(page, gateway, "overview")
    tokens, latency = (page.get_by_role("figure", name=title) for title in ("Tokens a second", "Time to first token"))
    expect(latency.locator("dd")).to_have_text(["–", "–"])
    expect(latency.locator(".line")).to_have_count(0)
    assert gateway.chat("search") == 200
    expect(tokens.locator("dd")).to_have_text([re.compile("[1-9]")] * 2)
    expect(latency.locator("dd")).to_have_text([re.compile(r"\d m?s")] * 2)
    expect(latency.locator(".line")).to_have_count(2)
    page.get_by_label("Backend to plot").select_option("new")
    expect(tokens.locator("dd")).to_have_text(["0", "0"])
    expect(latency.locator(".line")).to_have_count(0)

    quantiles = """async () => {
        const { quantile } = await import("/ui/metrics.js");
        const buckets = (...counts) => new Map([1, 2, Infinity].map((bound, index) => [bound, counts[index]]));
        return [0.25, 0.5, 1].map((share) => quantile(share, buckets(12, 16, 18), buckets(10, 10, 10)));
    }"""
    assert page.evaluate(quantiles) == [1, 1.5, 2]


def test_shadows_and_canaries_show_their_results(page, serve, new):
    gateway = serve(f"""
        admin_key = "admin"
        {ENGINES}
        models.chat = {{ backends = ["old"], shadow = {{ backend = "new", share = 1.0 }} }}
        models.trial = {{ backends = ["old"], canary = {{ backend = "new", weight = 1.0, max_error_rate = 0.01 }} }}
        tenants.search.keys = ["search"]
    """)
    assert [gateway.chat("search"), gateway.chat("search", model="trial")] == [200, 200]
    visit(page, gateway, "overview")
    shadow, canary = page.locator(".shadow"), page.locator(".canary")
    expect(shadow.locator("dt")).to_have_text(["Same reply"])
    expect(canary.locator(".badge")).to_have_text("Serving")
    new.pieces = ["Goodbye"]
    assert gateway.chat("search") == 200
    expect(shadow.locator("dl > div")).to_have_text(["Same reply" + "1" + "50%", "Different text" + "1" + "50%"])
    new.can_chat = False
    assert gateway.chat("search", model="trial") == 200
    expect(canary.locator(".badge")).to_have_text("Withdrawn")
    expect(canary.locator("td:nth-child(-n + 3)")).to_have_text(["1", "50%", "1", "0%"])


def test_tenants_show_usage_against_budgets_and_can_be_suspended(page, serve):
    gateway = serve(TEAM)
    assert [gateway.chat(key) for key in ("search", "search", "batch")] == [200] * 3
    visit(page, gateway, "tenants")
    search = row(page, "search")
    expect(search.locator("td")).to_have_text(
        ["Active", "200 of 1,000", "200", "2.00", "2.00 of 50.00", "600 requests a minute", "Suspend"]
    )
    expect(cell(search, "Tokens today").locator(".bar span")).to_have_attribute("style", "width: 20%;")
    expect(cell(row(page, "batch"), "State")).to_have_text("Budget spent")
    confirm(page, search, "Suspend")
    expect(cell(search, "State")).to_have_text("Suspended")
    assert [gateway.chat("search"), gateway.chat("batch")] == [403, 200]
    press(search, "Resume")
    expect(cell(search, "State")).to_have_text("Active")
    assert gateway.chat("search") == 200


def test_ten_thousand_tenants_are_filtered_and_not_all_drawn(page, serve):
    visit(page, serve(TEAM + "".join(f"tenants.team{number} = {{}}\n" for number in range(9998))), "tenants")
    expect(page.get_by_text("The first 50 of 10,000 tenants")).to_be_visible()
    expect(page.locator("#tenants tbody tr")).to_have_count(50)
    page.get_by_label("Filter tenants").fill("TEAM9876")
    expect(page.locator("#tenants .name")).to_have_text(["team9876"])


def test_a_key_works_from_when_it_is_made_until_it_is_revoked(page, serve):
    gateway = serve(TEAM)
    visit(page, gateway, "keys")
    form = page.get_by_role("form", name="New key")
    form.get_by_text("Limits of its own").click()
    for label, text in ("Tenant", "nobody"), ("Name", "website"), ("Expires", "90d"), ("Open at once", "3"):
        form.get_by_label(label).fill(text)
    press(form, "Make key")
    expect(page.get_by_role("alertdialog")).to_contain_text("must name a tenant")
    press(page, "Close")
    form.get_by_label("Tenant").fill("search")
    press(form, "Make key")
    secret = page.get_by_role("textbox", name="The new key")
    key = secret.input_value()
    assert gateway.chat(key) == 200
    press(page, "Done")
    expect(page.locator("#secret")).to_have_value("")
    website = row(page, "website")
    expect(cell(website, "Rates")).to_have_text("3 at once")
    expect(cell(website, "Expires")).to_contain_text("UTC")
    assert key not in page.content()
    confirm(page, website, "Revoke")
    expect(cell(website, "State")).to_contain_text("Revoked")
    assert gateway.chat(key) == 401


def test_an_open_request_can_be_cancelled(page, serve):
    gateway = serve(TEAM)
    with gateway.open("search", "hold", stream=True) as response:
        visit(page, gateway, "requests")
        request = row(page, response.headers["x-request-id"])
        expect(cell(request, "Backend")).to_have_text("old")
        confirm(page, request, "Cancel")
        assert b'"code":"cancelled"' in response.read()
    press(page, "Refresh")
    expect(page.get_by_text("No request is open")).to_be_visible()


def test_the_playground_streams_from_two_backends_at_once(page, serve, old, new):
    new.pieces = ["Hello", " thou", " wörld"]
    visit(page, serve(TEAM), "playground")
    texts, verdict = page.locator("#replies .text"), page.locator("#verdict")
    ask(page, "hold")
    expect(texts).to_have_text(["Hello", "Hello"])
    new.release.set()
    expect(texts).to_have_text(["Hello", "Hello thou wörld"])
    expect(page.get_by_label("Right reply").locator("dd").nth(2)).to_have_text("3")
    press(page, "Stop")
    expect(page.get_by_label("Left reply")).to_contain_text("stopped")

    ask(page, "Hi")
    expect(verdict).to_have_text("The replies part at character 9.")
    new.can_chat = False
    ask(page, "Hi")
    expect(page.get_by_label("Right reply").get_by_role("alert")).to_contain_text("<b>out of memory</b>")
    expect(texts).to_have_text(["Hello there", ""])
    page.get_by_label("Right backend").select_option(label="old · chat")
    ask(page, "Hi")
    expect(verdict).to_have_text("The replies are the same.")
    assert (len(old.requests), len(new.requests)) == (5, 3)


def test_outages_are_told_and_pass(page, serve):
    gateway = serve(TEAM)
    error = {"error": {"message": "the store cannot be reached", "code": "store_unavailable"}}
    page.route(re.compile("/admin/(usage|keys)"), lambda route: route.fulfill(status=503, json=error))
    visit(page, gateway, "keys")
    expect(page.get_by_role("alert")).to_have_text("the store cannot be reached")
    go(page, "Tenants")
    expect(cell(row(page, "search"), "Tokens today")).to_have_text("– of 1,000")
    expect(cell(row(page, "search"), "State")).to_have_text("Unknown")
    expect(page.get_by_role("alert")).to_have_text("the store cannot be reached")

    go(page, "Overview")
    gateway.stop()
    expect(page.get_by_role("alert")).to_contain_text("The gateway does not answer.")
    gateway.start()
    expect(page.locator("#connection")).to_have_text("Live")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_hostile_names_and_output_stay_text_and_fit_a_phone(page, serve, old):
    name = json.dumps(HOSTILE)
    gateway = serve(f"""
        admin_key = "admin"
        backends = {{ {name} = {{ OLD }}, __proto__ = {{ NEW }} }}
        tenants.{name} = {{ keys = ["key"], tokens_per_day = 1_000_000 }}
        [models.{name}]
        backends = [{name}]
        shadow = {{ backend = "__proto__", share = 1.0 }}
        canary = {{ backend = "__proto__", weight = 0.0001 }}
    """)
    old.pieces = ["<script>alert(1)</script>", HOSTILE]
    page.set_viewport_size({"width": 390, "height": 844})

    def check(scope):
        expect(page.locator(scope).first).to_contain_text(HOSTILE)
        assert page.locator("main, dialog").locator("img, b, script").count() == 0
        assert page.evaluate("() => document.documentElement.scrollWidth") == 390

    assert gateway.chat("key", model=HOSTILE) == 200
    visit(page, gateway, "overview")
    expect(page.locator(".shadow dt")).to_have_text(["Different text"])
    check(".canary")
    confirm(page, row(page, HOSTILE), "Drain")
    press(row(page, HOSTILE), "Resume")
    go(page, "Keys")
    for label in "Tenant", "Name":
        page.get_by_role("form").get_by_label(label).fill(HOSTILE)
    press(page, "Make key")
    press(page, "Done")
    check("#key-list")
    go(page, "Playground")
    ask(page, "Hi")
    check("#replies .text")
    with gateway.open("key", "hold", model=HOSTILE, stream=True):
        go(page, "Requests")
        check("#request-list")
    check("#record-list")
    page.get_by_role("button", name="Story").last.click()
    check("#story")
    press(page, "Close")
    for name, scope in ("Usage", "#usage-list"), ("Audit", "#audit-list"):
        go(page, name)
        check(scope)
    go(page, "Tenants")
    press(row(page, HOSTILE), "Suspend")
    check("#question")
    press(page.get_by_role("dialog"), "Suspend")
    expect(cell(row(page, HOSTILE), "State")).to_have_text("Suspended")
