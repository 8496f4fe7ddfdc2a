"""The data that a panel or a page starts with."""

from .catalog import Json, pack
from .tabs import Report, all_tabs


def packed_report(report: Report) -> str:
    subject, main = report.subject, next(iter(report.drawn), None)
    data: Json = {
        "title": main.name if main else "",
        "summary": subject.summary,
        "main": main.id if main else None,
        "isProgram": subject.is_program,
        "hasKernel": report.can_replay,
        "tabs": [],
    }
    for tab in all_tabs():
        data |= (own := tab.data(report))
        if tab.is_shown(report, own):
            data["tabs"].append(tab.title)
    return pack(data | report.catalog.tables())
