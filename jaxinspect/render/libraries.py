"""How much of a library's inner workings gets a box."""

from itertools import groupby

from ..model import Call, Value
from .box import Box, enclose
from .calls import CATALYST_CALLS

_FEW = 3


def only_passes_on(call: Call, children: list[Box]) -> bool:
    """Whether a library's call only wraps another, or takes a gradient."""
    if len(children) > 1:
        return len({child.phase == "backward" for child in children}) > 1
    [only], is_function = children, call.kind == "function"
    if only.node:
        is_call = only.node.op in CATALYST_CALLS or (is_function and bool(only.node.bodies))
        return is_call or only.kind != "operation"
    is_own = only.kind == "operation" or (only.kind == "library" and is_function)
    return not is_own and call.name != "tree.map"


def without_helpers(call: Call, children: list[Box]) -> list[Box]:
    """Open a library function's lone helper, and its closures, which all go by its name."""
    names = call.name, call.name.rpartition(".")[2]
    shown: list[Box] = []
    for box in children:
        is_helper = box.kind == "library" and (len(children) == 1 or box.label in names)
        shown += box.children if is_helper else [box]
    return shown


def around_users_code(boxes: list[Box], last_use: dict[Value, int]) -> list[Box]:
    """Fold each stretch of a library's own work around the user's code into one box."""
    if not any(box.holds_users_code for box in boxes):
        return boxes
    shown = []
    for is_users, run in groupby(boxes, lambda box: box.holds_users_code):
        members = list(run)
        if not is_users and len(members) > _FEW:
            first = next((x for x in members if x.kind != "operation"), members[0])
            members = [enclose(f"{first.label}, …", "part", members, last_use)]
        shown += members
    return shown


def loop_label(loop: Box) -> str:
    """Name a library's loop after the layer or function that is most of its body."""
    call = next((x.call for x in loop.body.nodes if x.call.parent), None) if loop.body else None
    while call and call.parent:
        call = call.parent
    if not (call and call.is_library):
        return loop.label
    main = max(loop.children, key=lambda child: child.size)
    is_named = main.kind in ("function", "module", "scope") and 2 * main.size >= loop.size
    return main.label if is_named else loop.label
