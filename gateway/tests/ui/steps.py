"""The configs and the steps in the browser that the tests share."""

from playwright.sync_api import expect

ENGINES = """
backends.old = { OLD, max_concurrent = 4 }
backends.new = { NEW }
"""
# A request takes 100 tokens, and costs 1.
TEAM = f"""
admin_key = "admin"
{ENGINES}
models.chat = {{ backends = ["old"], fallbacks = ["new"], price = {{ input = 10_000, output = 10_000 }} }}
tenants.search = {{ keys = ["search"], tokens_per_day = 1000, cost_per_month = 50, requests_per_minute = 600 }}
tenants.batch = {{ keys = ["batch"], tokens_per_month = 100, on_budget_end = "warn" }}
"""


def sign_in(page, key):
    page.get_by_label("Admin key").fill(key)
    page.keyboard.press("Enter")


def visit(page, gateway, name):
    page.goto(f"{gateway.url}/ui#{name}")
    sign_in(page, "admin")
    expect(page.locator("#connection")).to_have_text("Live")


def go(page, name):
    page.get_by_role("link", name=name).click()


def row(page, name):
    heading = page.locator("th > :not(small)").and_(page.get_by_text(name, exact=True))
    return page.locator(".flush tbody tr:visible").filter(has=heading)


def cell(row, heading):
    return row.locator(f'[data-heading="{heading}"]')


def press(scope, name):
    scope.get_by_role("button", name=name).click()


def confirm(page, scope, verb):
    press(scope, verb)
    press(page.get_by_role("dialog"), verb)


def ask(page, prompt):
    page.get_by_label("Prompt").fill(prompt)
    press(page, "Send")
