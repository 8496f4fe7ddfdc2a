"""The debugger behind the panel's buttons."""

from typing import TYPE_CHECKING

from ..model.progress import Progress
from .catalog import Catalog, Json
from .sessions import replayed

if TYPE_CHECKING:
    from ..execute.debugger import Debugger


def _debug(debugger: "Debugger", params: Json, progress: Progress) -> Json:
    match command := params["command"]:
        case "step" | "step_into" | "step_out":
            getattr(debugger, command)(params["by"])
        case "back" | "restart":
            getattr(debugger, command)()
        case "resume":
            debugger._resume(progress)
        case "go_to_step":
            debugger.go_to_step(params["step"])
        case "break_at":
            added = debugger.break_at(**params["at"])
            if sum(x.text == added.text for x in debugger.breakpoints) > 1:
                debugger.clear(added)
        case "clear":  # It may be gone already, through a second click or another view.
            for point in debugger.breakpoints:
                if point._serial == params["serial"]:
                    debugger.clear(point)
    return stop_data(debugger)


def stop_data(debugger: "Debugger") -> Json:
    stop, catalog = debugger.where, Catalog()
    return {
        "nodes": [node.id for node in stop.nodes],
        "isEquation": stop._place.is_equation,
        "phase": stop.phase,
        "reason": stop.reason,
        "stack": [catalog.place(line) for line in stop.stack],
        "loops": [
            {"node": node.id, "name": node.call.name, "step": step, "count": count}
            for node, step, count in stop._loops()
        ],
        "rows": [row._asdict() for row in stop._rows()],
        "notes": stop._notes(),
        "canGoBack": bool(debugger._history),
        "breakpoints": [
            {
                "serial": x._serial,
                "text": x.text,
                "nodes": [] if x._test else [node.id for node in x._depths],
            }
            for x in debugger.breakpoints
        ],
        **catalog.tables(),
    }


REQUESTS = {"debug": replayed(_debug)}
