"""What the dashboard says is right, or it says that it does not know."""

import json
import re

import pytest
from playwright.sync_api import expect
from steps import ENGINES, TEAM, ask, cell, confirm, go, press, row, visit

SHADOW = 'shadow = { backend = "new", share = 1.0 }'
CANARY = 'canary = { backend = "new", weight = 1.0 }'


def on_trial(trial):
    return f"""
        admin_key = "admin"
        {ENGINES}
        backends.third = {{ NEW }}
        models.chat = {{ backends = ["old"], {trial} }}
        tenants.search.keys = ["search"]
    """


def test_a_trial_that_replaces_another_starts_from_nothing(page, serve, new):
    gateway = serve(on_trial(SHADOW))
    visit(page, gateway, "overview")
    assert gateway.chat("search") == 200
    expect(page.locator(".shadow dt")).to_have_text(["Same reply"])
    gateway.reload('backend = "new"', 'backend = "third"')
    expect(page.locator(".shadow")).to_contain_text(re.compile("third.*No request has been mirrored yet"))
    new.can_chat = False
    assert gateway.chat("search") == 200
    expect(page.locator(".shadow dt")).to_have_text(["Failed"])
    gateway.reload(SHADOW.replace("new", "third"), CANARY.replace("new", "third"))
    expect(page.locator(".canary .badge")).to_have_text("No results yet")
    expect(page.locator(".canary td")).to_have_text(["0", "–", "0", "–", "–"] * 2)


def test_a_shadow_lists_the_requests_that_differ_and_says_when_rounding_cannot_be_ruled_out(page, serve, new):
    gateway = serve(on_trial(SHADOW))
    new.reasoning = "Let me see."
    with gateway.open("search", "Hi") as response:
        response.read()
    visit(page, gateway, "overview")
    shadow = page.locator(".shadow")
    expect(shadow).to_contain_text("For 1 of the different texts, no logprobs tell")
    shadow.locator("summary").click()
    new.reasoning = ""
    assert gateway.chat("search") == 200
    expect(shadow.locator("dt")).to_have_text(["Same reply", "Different text"])
    expect(shadow.get_by_text(response.headers["x-request-id"])).to_be_visible()


def test_a_canary_that_is_refusing_drained_or_down_is_not_serving(page, serve, new):
    gateway = serve(on_trial(CANARY))
    visit(page, gateway, "overview")
    state = page.locator(".canary .badge")
    assert gateway.chat("search") == 200
    expect(state).to_have_text("Serving")
    new.refusal = 400
    assert [gateway.chat("search") for _ in range(3)] == [200] * 3
    expect(state).to_have_text("Refusing")
    new.refusal = None
    assert gateway.chat("search") == 200
    expect(state).to_have_text("Degraded")
    confirm(page, row(page, "new"), "Drain")
    expect(state).to_have_text("Drained")
    new.is_up = False
    press(row(page, "new"), "Resume")
    expect(state).to_have_text("Down")


def test_errors_that_clients_get_are_shown_although_no_backend_has_failed(page, serve, old):
    gateway = serve(on_trial("retries = 0"))
    old.refusal = 429
    assert [gateway.chat("search") for _ in range(3)] == [429] * 3
    visit(page, gateway, "overview")
    errors = page.locator("#errors")
    expect(errors).to_have_text("Since the gateway started, 3 of 3 requests got an error: 3 with status 429.")
    expect(cell(row(page, "old"), "Health")).to_have_text("Refusing")
    old.refusal = None
    assert gateway.chat("search") == 200
    expect(errors).to_be_hidden()
    gateway.admin("POST", "backends/old/drain")
    assert gateway.chat("search") == 503
    expect(errors).to_have_text("In the last minute, 1 of 2 requests got an error: 1 with status 503.")
    expect(page.get_by_role("figure", name="Requests a second").locator("dd").nth(1)).to_have_text(re.compile("[1-9]"))


def test_a_budget_that_refuses_requests_is_spent_until_it_is_raised(page, serve):
    budget = 'tokens_per_day = 150, on_budget_end = "refuse"'
    gateway = serve(f'{TEAM}tenants.small = {{ keys = ["small"], {budget} }}')
    assert gateway.chat("small", max_tokens=500) == 429
    visit(page, gateway, "tenants")
    small = row(page, "small")
    expect(small.locator(".badge")).to_have_text("Request too large")
    assert [gateway.chat("small", max_tokens=60) for _ in range(2)] == [200, 429]
    expect(cell(small, "Tokens today")).to_have_text("100 of 150")
    expect(cell(small, "State")).to_contain_text(re.compile("^Budget spent.*has 50 tokens left"))
    gateway.reload("tokens_per_day = 150", "tokens_per_day = 1500")
    expect(cell(small, "State")).to_have_text("Active")


def test_a_tenant_at_its_rate_is_not_active(page, serve):
    gateway = serve(TEAM + 'tenants.slow = { keys = ["slow"], requests_per_minute = 1 }')
    assert [gateway.chat("slow") for _ in range(2)] == [200, 429]
    visit(page, gateway, "tenants")
    expect(cell(row(page, "slow"), "State").locator(".badge")).to_have_text("Rate limited")


def test_a_key_is_active_only_while_its_tenant_is_known_to_be(page, serve):
    gateway = serve(TEAM + "tenants.gone = {}")
    for tenant in "gone", "search", "batch":
        gateway.admin("POST", "keys", {"tenant": tenant, "name": tenant})
    gateway.admin("POST", "tenants/batch/suspend")
    gateway.reload("tenants.gone = {}", "")
    visit(page, gateway, "keys")
    states = page.locator("#key-list .badge")
    expect(states).to_have_text(["Tenant suspended", "Active", "No tenant"])
    page.route(re.compile("/admin/keys"), lambda route: route.fulfill(status=503))
    go(page, "Tenants")
    go(page, "Keys")
    expect(states).to_have_text(["Unknown"] * 3)


@pytest.mark.parametrize(
    "difference, verdict, marks",
    [
        ({"reasoning": "I think not"}, "The reasoning parts at character 9.", ["so", "not"]),
        ({"reasoning": ""}, "The reasoning parts at character 1.", ["I think so", ""]),
        ({"finish_reason": "length"}, "The finish reasons differ: stop and length.", ["stop", "length"]),
        ({"pieces": ["Hello"]}, "The replies part at character 6.", [" there", ""]),
    ],
)
def test_the_playground_marks_any_difference_in_both_replies(page, serve, old, new, difference, verdict, marks):
    old.reasoning = new.reasoning = "I think so"
    vars(new).update(difference)
    visit(page, serve(TEAM), "playground")
    ask(page, "Hi")
    expect(page.locator("#verdict")).to_have_text(verdict)
    expect(page.locator("#replies mark:visible")).to_have_text(marks)


def test_a_double_click_resumes_one_tenant_and_rows_stay_under_the_pointer(page, serve):
    gateway = serve(TEAM)
    for tenant in "batch", "search":
        gateway.admin("POST", f"tenants/{tenant}/suspend")
    visit(page, gateway, "tenants")
    names, states = page.locator("#tenant-list .name"), page.locator("#tenant-list .badge")
    page.get_by_role("button", name="Resume batch").click()
    expect(states).to_have_text(["Active", "Suspended"])
    page.mouse.move(0, 0)
    expect(names).to_have_text(["search", "batch"])
    # The second click of a double click, on the row that has moved up.
    page.get_by_role("button", name="Resume search").hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    go(page, "Keys")
    expect(page.get_by_text("No key has been made")).to_be_visible()
    assert [tenant["suspended"] for tenant in json.loads(gateway.admin("GET", "tenants"))["data"]] == [False, True]


def test_tokens_and_costs_are_exact(page, serve, old):
    gateway = serve(
        TEAM.replace("input = 10_000, output = 10_000", "input = 1, output = 3.5").replace("1000", "1234567")
    )
    old.pieces, old.tokens_per_piece = ["Hi"], 4351
    assert gateway.chat("search") == 200
    visit(page, gateway, "tenants")
    expect(cell(row(page, "search"), "Tokens today")).to_have_text("4,449 of 1,234,567")
    expect(cell(row(page, "search"), "Cost today")).to_have_text("0.0153265")


def test_live_keys_come_first_and_the_rest_are_on_further_pages(page, serve):
    gateway = serve(TEAM)
    gateway.admin("POST", "keys", {"tenant": "search", "name": "live"})
    for _ in range(60):
        gateway.admin("DELETE", "keys/" + json.loads(gateway.admin("POST", "keys", {"tenant": "search"}))["id"])
    visit(page, gateway, "keys")
    names = page.locator("#key-list .name")
    expect(names).to_have_text(["live"] + ["Unnamed"] * 49)
    press(page, "Next")
    expect(page.get_by_text("51 to 61 of 61 keys")).to_be_visible()
    expect(names).to_have_count(11)
    page.get_by_label("Filter keys").fill("live")
    expect(names).to_have_text(["live"])


def test_a_request_is_found_by_the_id_of_its_reply(page, serve, cleanup):
    gateway = serve(TEAM.replace("max_concurrent = 4", "max_concurrent = 8"))
    for _ in range(8):
        response = gateway.open("batch", "hold", stream=True)
        cleanup(response.close)
    reply = json.loads(response.readline().removeprefix(b"data: "))["id"]
    request = response.headers["x-request-id"]
    visit(page, gateway, "requests")
    for text in reply, reply[:30], f"msg_{request}", f"fc_{request}_0":
        page.get_by_label("Filter requests").fill(text)
        expect(page.locator("#request-list th code")).to_have_text([request])


def test_a_keys_expiry_is_shown_before_it_is_made(page, serve):
    gateway = serve(TEAM)
    visit(page, gateway, "keys")
    for text, shown in [
        ("3M", r"on \d{4}-.* UTC, in 3 minutes. For months, write 3mo"),
        ("3mo", r"in (89|9[012]) days"),
        ("2999-01-02", "on 2999-01-02 00:00 UTC"),
        ("soon", "must be a span"),
        ("", "never"),
    ]:
        page.get_by_role("form").get_by_label("Expires").fill(text)
        expect(page.locator("#expiry")).to_contain_text(re.compile(shown))
    assert json.loads(gateway.admin("GET", "keys"))["data"] == []


def test_every_token_of_a_chunk_is_timed(page, serve, old):
    gateway = serve(TEAM)
    old.tokens_per_piece = 5
    visit(page, gateway, "overview")
    assert gateway.chat("search") == 200
    expect(page.get_by_role("figure", name="Time between tokens").locator("dd").first).to_contain_text("s")
    assert re.search(r"between_tokens_seconds_count\S* 9\n", gateway.admin("GET", "metrics"))
