import jax
from playwright.sync_api import expect
from timelines import CALL, SAVE, give_timeline, slow_loop

import jaxinspect as ji
from jaxinspect.compare.merging import merged
from jaxinspect.model.processes import Process, SharedCall
from jaxinspect.recording import log_in


def log_of(rank, state, saved, calls, idle_s, at, inside):
    with ji.record() as recording:
        jax.jit(lambda x: x + 1)(1.0)
    log, shared = log_in(give_timeline(recording, slow_loop())), ("step", CALL, (), (0, 1, 2, 3))
    log.processes = [Process(rank, 4, state, 100.0, saved, calls, idle_s, at, inside)]
    log.processes[0].shared_calls = [SharedCall(*shared, calls)]
    return log


def test_each_rank_has_a_row_that_leads_to_its_finding(show):
    logs = [
        log_of(0, "running", 230.0, 11, 25.0, CALL, "step"),
        log_of(1, "running", 218.0, 11, 13.0, CALL, "step"),
        log_of(3, "ended", 205.0, 10, 0.0, SAVE, "KeyError"),
    ]
    panel = show(ji.Recording(merged(logs, {})))
    panel.tab("Timeline")
    expect(panel.root.locator(".ji-time-heading")).to_contain_text("on rank 0")

    panel.tab("Ranks")
    rows = panel.root.locator(".ji-table:visible tbody tr")
    expect(rows).to_contain_text(
        ["inside step", "saved 12.0 s earlier", "is not in this recording", "raised KeyError"]
    )
    rows.last.get_by_role("button", name="Rank 3 never reached").click()
    expect(panel.root.get_by_role("tab", selected=True)).to_contain_text("Findings")
