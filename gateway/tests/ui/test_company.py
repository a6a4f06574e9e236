"""Sign-in, self-service, tenants and reports in Chromium, with a real OpenID Connect provider."""

import os
import subprocess
import time
import uuid

import pytest
from playwright.sync_api import expect
from servers import Provider, Webhook, free_address
from steps import ENGINES, TEAM, cell, confirm, go, press, row, visit

CONFIDENTIAL = 'client_id = "dashboard", client_secret = "a secret: +/%"'
# A request takes 100 tokens, and costs 1.
MODELS = f"""
{ENGINES}
models.chat = {{ backends = ["old"], aliases = ["gpt-4o"], price = {{ input = 10_000, output = 10_000 }} }}
"""


@pytest.fixture
def company(serve, cleanup):
    """Starts replicas whose dashboards take sign-ins."""

    def company(config, replicas=1, client=CONFIDENTIAL, **provider_settings):
        addresses = [free_address() for _ in range(replicas)]
        provider = Provider(addresses, **provider_settings)
        cleanup(provider.stop)
        roles = 'scopes = ["email", "groups"], tenant_claim = "groups", operator_role = "platform"'
        oidc = f'oidc = {{ issuer = "{provider.url}", {client}, {roles} }}'
        return [serve(f"{oidc}\n{config}\n{MODELS}", address, str(index)) for index, address in enumerate(addresses)]

    return company


def sign_in(page, gateway, person):
    page.goto(f"{gateway.url}/ui")
    go(page, "company account")
    page.get_by_label("Login").fill(person)
    press(page, "Continue")
    expect(page.locator("#user")).to_have_text(f"{person}@example.com")
    return page


def make_key(page, name):
    page.get_by_role("navigation").get_by_role("link", name="Keys").click()
    page.get_by_role("form").get_by_label("Name").fill(name)
    press(page, "Make key")
    key = page.get_by_role("textbox", name="The new key").input_value()
    press(page, "Done")
    return key


def pages_of(page):
    return page.get_by_role("navigation").get_by_role("link")


def eventually(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize("stores", ["sqlite", "on_store_servers"])
def test_a_team_is_added_spends_a_budget_and_has_it_raised_on_two_replicas(
    stores, new_page, company, cleanup, tmp_path
):
    if stores == "sqlite":
        config = f'store = "sqlite://{tmp_path}/shared.db"'
    elif server := os.environ.get("TEST_POSTGRES"):
        database = f"test_{uuid.uuid4().hex}"
        subprocess.run(["psql", f"{server}/postgres", "-qc", f"CREATE DATABASE {database}"], check=True)
        config = f'store = "{server}/{database}"\nlimits = "{os.environ["TEST_REDIS"]}/1"'
    else:
        pytest.skip("needs PostgreSQL and Valkey; run .ci/stores")
    webhook = Webhook()
    cleanup(webhook.stop)
    one, other = company(f'{config}\nalerts.webhook = "{webhook.url}"', replicas=2)
    written = [gateway.config.stat().st_mtime_ns for gateway in (one, other)]

    operator = sign_in(new_page(), one, "olga")
    go(operator, "Tenants")
    press(operator, "Add tenant")
    dialog = operator.get_by_role("dialog")
    dialog.get_by_label("Name").fill("search")
    dialog.get_by_label("Labels").fill("cost_centre = 4711")
    dialog.get_by_text("Each key").click()
    dialog.get_by_role("group", name="Each key").get_by_label("Tokens a day").fill("500")
    dialog.get_by_label("Models").first.fill("caht")
    press(dialog, "Save")
    expect(dialog.get_by_role("alert")).to_contain_text("did you mean `chat`?")
    dialog.get_by_label("Models").first.fill("chat")
    press(dialog, "Save")
    expect(row(operator, "search")).to_contain_text("cost_centre=4711")

    ann = sign_in(new_page(), other, "ann")
    expect(ann.locator("#own-budgets")).to_contain_text("500 tokens a day")
    expect(ann.locator("#own-models")).to_contain_text("Also as gpt-4o")
    snippet = ann.locator("#snippets pre").first.inner_text()
    key = make_key(ann, "laptop")
    environment = {**os.environ, "ROUNDHOUSE_KEY": key, "no_proxy": "127.0.0.1"}
    assert b"Hello there" in subprocess.check_output(["sh", "-c", snippet], env=environment)
    # Without Redis, replicas learn of each other's spending only once a minute.
    spenders = [one, other] if stores == "on_store_servers" else [other, other]
    assert [spenders[turn % 2].chat(key) for turn in range(6)] == [200] * 4 + [429] * 2

    alerts = [webhook.alerts.get(timeout=30) for _ in range(2)]
    assert [(it["tenant"], it["budget"], it["threshold"]) for it in alerts] == [
        ("search", "tokens_per_day", 0.8),
        ("search", "tokens_per_day", 1),
    ]
    assert "(laptop, ann@example.com)" in alerts[1]["text"]
    ann.reload()
    expect(cell(row(ann, "laptop"), "State")).to_have_text("Budget spent")

    go(operator, "Keys")
    press(row(operator, "laptop"), "Edit")
    dialog.get_by_label("Tokens a day").fill("5000")
    press(dialog, "Save")
    eventually(lambda: other.chat(key) == 200)
    expect(cell(row(ann, "laptop"), "Budgets")).to_have_text("600 of 5,000 tokens a day")

    go(operator, "Audit")
    expect(operator.locator("#audit-list tr", has_text="change key")).to_contain_text("olga@example.com")
    expect(operator.locator("#audit-list tr", has_text="create key")).to_contain_text("ann@example.com")
    assert webhook.alerts.empty()
    assert [gateway.config.stat().st_mtime_ns for gateway in (one, other)] == written
    assert [gateway.process.poll() for gateway in (one, other)] == [None, None]


def test_each_role_sees_its_part_and_somebody_who_has_left_loses_all(new_page, company):
    [gateway] = company("tenants = { search = {}, ads = {} }", client='client_id = "public"', claims_in_id_token=True)
    ann, bo, lead, olga, guest = (sign_in(new_page(), gateway, it) for it in ("ann", "bo", "lead", "olga", "guest"))
    expect(pages_of(ann)).to_have_text(["Start", "Keys", "Usage", "Requests"])
    expect(pages_of(lead)).to_have_text(["Start", "Tenants", "Keys", "Usage", "Requests", "Audit"])
    expect(pages_of(guest)).to_have_count(0)
    expect(guest.get_by_text("none of your groups or roles")).to_be_visible()

    keys = [make_key(ann, "of ann"), make_key(bo, "of bo in ads")]
    bo.get_by_label("Work in").select_option("search")
    expect(bo.get_by_text("No key has been made yet")).to_be_visible()
    keys.append(make_key(bo, "of bo in search"))
    assert [gateway.chat(key) for key in keys + keys[2:]] == [200] * 4
    for page, names, cost in (ann, ["of ann"], "1.00"), (lead, ["of bo in search", "of ann"], "3.00"):
        go(page, "Usage")
        expect(page.get_by_role("figure", name="Cost by day").locator("dd")).to_have_text([cost])
        pages_of(page).get_by_text("Keys").click()
        expect(page.locator("#key-list .name")).to_have_text(names)

    confirm(ann, row(ann, "of ann"), "Revoke")
    go(olga, "Keys")
    confirm(olga, row(olga, "of bo in ads"), "Offboard")
    expect(cell(row(olga, "of bo in search"), "State")).to_contain_text("Revoked")
    assert [gateway.chat(key) for key in keys] == [401] * 3
    expect(bo.get_by_role("link", name="company account")).to_be_visible()


def test_a_session_is_only_the_dashboards_and_ends_with_signing_out(page, company):
    [gateway] = company("tenants.search = {}")
    page.goto(f"{gateway.url}/ui")
    expect(page.get_by_label("Admin key")).to_be_hidden()
    go(page, "company account")
    press(page, "Deny")
    expect(page.get_by_role("alert")).to_contain_text("did not sign you in (access_denied)")
    go(page, "company account")
    page.goto(f"{gateway.url}/ui/callback?code=of-another&state=of-another")
    expect(page.get_by_role("alert")).to_contain_text("not begun in this browser")

    sign_in(page, gateway, "ann")
    [cookie] = [it for it in page.context.cookies() if it["name"] == "roundhouse_session"]
    assert (cookie["httpOnly"], cookie["sameSite"], cookie["path"]) == (True, "Lax", "/admin")

    def status(**headers):
        headers["cookie"] = f"roundhouse_session={cookie['value']}"
        return gateway.status("GET", "/admin/keys", {name.replace("_", "-"): it for name, it in headers.items()})

    assert status(x_requested_with="dashboard") == 200
    assert status() == 401
    assert status(x_requested_with="dashboard", origin="https://elsewhere.example") == 403
    press(page, "Sign out")
    expect(page.get_by_role("link", name="company account")).to_be_visible()
    assert status(x_requested_with="dashboard") == 401


def test_a_stored_tenant_is_changed_and_removed_and_one_of_the_file_is_not(page, serve):
    gateway = serve(TEAM)
    settings = {"name": "ads", "tokens_per_day": 5, "labels": {"a": "1", "b": "2"}, "max_queued": 7}
    gateway.admin("POST", "tenants", settings)
    visit(page, gateway, "tenants")
    expect(row(page, "search")).to_contain_text("Set in the config file")
    expect(row(page, "search").get_by_role("button")).to_have_text(["Suspend"])
    press(row(page, "ads"), "Edit")
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Tokens a day").first.fill("")
    dialog.get_by_label("Labels").fill("b=3")
    press(dialog, "Save")
    expect(row(page, "ads").locator("th small").last).to_have_text("b=3")
    expect(cell(row(page, "ads"), "Tokens today")).to_have_text("0")
    assert '"max_queued":7' in gateway.admin("GET", "tenants/ads")
    confirm(page, row(page, "ads"), "Remove")
    expect(row(page, "ads")).to_have_count(0)


def test_usage_is_plotted_and_exported_and_a_request_tells_its_story(page, serve, old):
    config = TEAM.replace("{ NEW }", "{ NEW, price = { input = 290_000, output = 290_000 } }")
    gateway = serve(config.replace('keys = ["search"]', 'keys = ["search"], labels.centre = "Süd"'))
    assert gateway.chat("search", user="=cmd()") == 200
    old.can_chat = False
    with gateway.open("search", "Hi") as response:
        request = response.headers["x-request-id"]

    visit(page, gateway, "usage")
    costs = page.get_by_role("figure", name="Cost by day")
    expect(costs.locator("dd")).to_have_text(["2.00", "29.00"])
    expect(costs.locator("rect")).to_have_count(2)
    page.get_by_label("Group by").select_option("label:centre")
    page.get_by_label("Then by").select_option("end_user")
    expect(cell(row(page, "Süd"), "Backend cost")).to_have_text(["29.00", "0.00"])
    with page.expect_download() as download:
        press(page, "Export CSV")
    lines = download.value.path().read_text("utf-8-sig").splitlines()
    assert lines[1:] == ["Süd,,1,98,0,2,1.00,0,29.00", "Süd,'=cmd(),1,98,0,2,1.00,0,0.00"]

    go(page, "Requests")
    page.get_by_label("A request's id").fill(f" chatcmpl-{request} ")
    press(page, "Find")
    attempts = page.get_by_role("dialog").get_by_role("listitem")
    expect(attempts.locator(".name")).to_have_text(["old", "new"])
    expect(attempts.locator(".badge")).to_have_text(["Failed", "Accepted"])
    press(page, "Close")
    assert gateway.chat("wrong") == 401
    page.get_by_label("Outcome").select_option("rejected")
    expect(page.locator('#record-list [data-heading="Outcome"]')).to_have_text(["Rejected" + "401 invalid_api_key"])
