from browsing import Panel
from playwright.sync_api import expect

SETUP = """\
import pathlib, time, jax.numpy as jnp, jaxinspect as ji

def cost(params, floor):
    return jnp.sqrt(params["w"] ** 2 - floor).sum()

def task(floor=-1.0, gate=None, size=2):
    result = ji.train(cost, lambda: {"w": jnp.ones(size)}, floor=floor, learning_rate=0.05)
    while gate and not pathlib.Path(gate).exists():
        time.sleep(0.05)
    return result

tasks = {"<b>smooth</b>": {}, "diverges": {"floor": 0.1}}
tasks |= {"slow": {"gate": "go"}, "bad": {"size": "2"}}"""


def test_the_table_follows_a_sweep_and_a_row_opens_its_panel(lab):
    lab.create(SETUP, "ji.sweep(task, tasks)")
    lab.start_all()
    cell = lab.cells.nth(1)
    table = cell.locator(".ji-sweep")
    rows, bar = table.locator("tbody tr"), table.get_by_role("progressbar")
    expect(rows.nth(2)).to_contain_text("running", timeout=120_000)
    expect(rows.nth(2).get_by_role("img", name="The loss over 100 steps")).to_be_visible()
    expect(bar).to_have_attribute("aria-valuenow", "2")
    expect(rows.nth(0)).to_contain_text("<b>smooth</b>")
    expect(rows.nth(1)).to_contain_text("NaN")
    expect(rows.nth(3)).to_contain_text("waiting")

    # A row that is chosen while its task runs opens once that has finished.
    rows.nth(2).click()
    (lab.home / "go").touch()
    expect(table).to_contain_text("4 tasks · 3 done · 1 failed")
    panel = Panel(cell.locator(".ji-panel:not(.ji-sweep)"))
    expect(panel.root.locator(".ji-summary")).to_contain_text("99 cache hits")
    expect(table).to_have_count(1)
    expect(cell.locator(".ji-still")).to_be_hidden()

    rows.nth(2).press("ArrowUp")
    lab.page.keyboard.press("Enter")
    expect(panel.root).to_contain_text("jnp.sqrt(params")
    expect(panel.root.locator(".ji-finding").first).to_contain_text("In[1]:4")
    rows.nth(3).click()
    expect(table.locator(".ji-error")).to_contain_text("TypeError")
    expect(table.locator(".ji-error")).to_contain_text('File "In[1]", line 7')
    rows.nth(3).click()
    expect(panel.root).to_have_count(0)

    lab.restart_kernel()
    rows.nth(0).click()
    expect(table.get_by_role("alert")).to_contain_text("Run the cell again")
    lab.command("docmanager:save")
    lab.shut_down_kernels()
    lab.open()
    expect(cell.locator(".ji-still")).to_contain_text("4 tasks · 3 done · 1 failed")
    expect(cell.get_by_text("Error displaying widget")).to_be_hidden()


def test_a_long_sweep_in_the_background_leaves_the_notebook_free(lab):
    lab.run(
        "import time, jaxinspect as ji\n"
        "def task(index):\n"
        "    while index == 70: time.sleep(0.05)\n"
        "    return index\n"
        "handle = ji.sweep(task, 80, wait=False)\nhandle",
        "while len(handle.results()) < 70: time.sleep(0.05)\nhandle.cancel()",
    )
    table = lab.cells.nth(0).locator(".ji-sweep")
    expect(table).to_contain_text("80 tasks · 70 done · 10 cancelled", timeout=120_000)
    expect(table.locator('tr[data-state="done"]')).to_have_count(70)
    table.locator("tbody tr").last.click()
    expect(table.locator(".ji-error")).to_contain_text("cancelled before this task began")

    still = lab.cells.nth(0).locator(".ji-still")
    expect(still).to_contain_text("80 tasks · 70 done · 10 cancelled")
    expect(still).to_be_hidden()
    lab.command("docmanager:save")
    lab.shut_down_kernels()
    lab.open()
    expect(still).to_contain_text("80 tasks · 70 done · 10 cancelled")
    expect(still).to_be_visible()
    expect(lab.cells.nth(0).get_by_text("Error displaying widget")).to_be_hidden()


def test_the_table_shows_each_argument_that_varies_and_each_metric(lab):
    lab.run(
        "import jaxinspect as ji\n"
        "def fit(learning_rate, weight_decay, hidden_width, warmup_steps, activation):\n"
        "    return {'train_loss': learning_rate * 7, 'accuracy': hidden_width / 1000}\n"
        "same = {'weight_decay': 0.01, 'warmup_steps': 100, 'activation': 'gelu'}\n"
        "grid = [{'hidden_width': w, 'learning_rate': r} for w in (64, 128) for r in (.1, .01)]\n"
        "ji.sweep(fit, [same | task for task in grid]);"
    )
    table = lab.cells.nth(0).locator(".ji-sweep")
    named = ":is(.argument, .metric)"
    expect(table.locator(f"th{named}")).to_have_text(
        ["hidden_width", "learning_rate", "train_loss", "accuracy"]
    )
    cells = table.locator("tbody tr").last.locator(f"td{named}")
    expect(cells).to_have_text(["128", "0.01", "0.07", "0.128"])
    expect(cells.last).to_be_in_viewport(ratio=1)
