"""docs/api.md is the promise, and this holds the code to it, both ways.

What a release has listed there stays. When a test here fails, restore the name or the signature.
Only a new name may be added to the page, or to `PRIVATE`.
"""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from IPython.core.interactiveshell import InteractiveShell
from timelines import made_up_timeline

import jaxinspect as ji
from jaxinspect import pytest_plugin
from jaxinspect.cli.main import main, make_parser
from jaxinspect.execute.mismatches import Mismatch
from jaxinspect.model.memory import AliveArrays, AliveGroup
from jaxinspect.model.processes import Process

ROOT = Path(__file__).parent.parent
SAMPLE = str(ROOT / "tests/storage/samples/format-1.jir")
PRIVATE = {
    "Location": "lines",
    "Trace": "depth has_graph size",
    "CacheEntry": "id miss_causes",
    "Sample": "failure",
    "Finding": "subject on_ranks",
    "Process": (
        "earlier_recordings launched began saved shared_calls has_ended has_raised is_stalled "
        "coordinator has_heartbeat nonce has_failed_alone may_be_rank_beside"
    ),
    "Callback": "id argument_paths result_paths",
    "Graph": "body has_digests",
    "Node": "bodies call params scopes title safe_params digest",
    "Value": "id type literal has_gradient digest",
    "Tensor": "is_inexact is_global sharded_text",
    "Residual": "value",
    "Profile": "spans",
    "Roofline": "heading",
    "Memory": "heading",
    "AliveArrays": "heading",
}
"""What the package's own modules read, and so has no underscore."""


def tables_in(page):
    """Under each heading, its table's rows. A cell is the list of its code spans."""
    parts = re.split(r"^## `?(.*?)`?$", page.read_text(encoding="utf-8"), flags=re.MULTILINE)
    return {
        heading: [
            [re.findall("`(.*?)`", cell) for cell in row[1:-1].split("|")]
            for row in re.findall(r"^\|.*", text, re.MULTILINE)[2:]
        ]
        for heading, text in zip(parts[1::2], parts[2::2], strict=True)
    }


TABLES = tables_in(ROOT / "docs/api.md")
FUNCTIONS = [row[0][0] for row in TABLES.pop("Functions")]
MAGICS, COMMANDS, _ = TABLES.pop("Magics"), TABLES.pop("Commands"), TABLES.pop("Errors")
CLASSES = {row[0][0]: row[2] for row in TABLES.pop("Plain data")}
CLASSES |= {name: [x for row in rows for x in row[0]] for name, rows in TABLES.items()}


def name_in(entry):
    return entry.partition("(")[0]


def assert_as_documented(function, entry):
    def parameters(function):
        return [
            (x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()
        ]

    written = eval(f"lambda {entry.partition('(')[2][:-1]}: None")
    assert parameters(function) == parameters(written), entry
    assert function.__doc__, entry


@pytest.fixture(scope="module")
def held():
    """One object of each class, reached as a user would reach it."""
    loaded, x = ji.load(SAMPLE), jnp.ones(2)
    program = ji.inspect(lambda x: jax.nn.softmax(x)[0], x)
    debugger, graph = program.debug(), program.graph
    diff, timing, profile = ji.diff(loaded, program), loaded.timings[0], loaded.profiles[0]
    handle = ji.sweep(ji.train, 1, wait=False, cost_fn=jnp.sum, factory=lambda: x, skip_opt=True)
    (result,), trace, entry = handle.wait(), loaded.traces[0], loaded.cache_entries[0]
    history = ji.load(SAMPLE.replace("format-1", "format-2")).history("step")
    memory = ji.inspect(jnp.sin, jnp.ones(64)).memory()
    alive = AliveArrays([4], [8], [AliveGroup(trace.arguments["x"], [1])])
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("i",)), jax.P("i"))
    sent = ji.inspect(jnp.sum, jax.device_put(x, rows)).collectives()
    timeline = made_up_timeline()
    compared = ji.inspect(lambda x: (x + 1e8) - 1e8, x).compare(lambda x: (x + 1e8) - 2e8)
    roofline = program.profile().roofline
    objects = [
        *(roofline, roofline.whole),
        *(compared, compared.first, compared.first.operands[0], compared.results[0]),
        *(timeline, timeline.by_line[0], timeline.slowest_step),
        *(sent, sent[0], sent[0].transfers[0], sent.arguments[0], sent.arguments[0].layout),
        *(memory, memory.by_line[0], memory.advise()[0], alive, alive.groups[0]),
        *(loaded, loaded.findings[0], loaded.arrays[0], trace, trace.location, entry, entry.key),
        *(loaded.callbacks[0], loaded.callbacks[0].samples[0], trace.arguments["x"]),
        *(program, program.residuals[0], program.decompose(only="softmax").opened[0]),
        *(history, history.layers()[0], Process(0, 2, "ended", 0.0, 1.0)),
        *(graph, graph.nodes[0], graph.inputs[0]),
        *(debugger, debugger.where, debugger.break_at("nan"), debugger.summary(0)),
        Mismatch("result", (), 1.0, 0.0, graph.nodes[0]),
        *(timing, timing.run, profile, profile.by_line[0], profile.operations[0]),
        *(diff, diff.changes[0], diff.figures[0], handle, result, result.value),
        *(ji.pure_callback(abs, float), ji.accelerate(abs), ji.ScopedCache("a"), ji.fingerprint(1)),
    ]
    return {type(item).__name__.removeprefix("Notebook"): item for item in objects}


def public_names_of(item):
    inherited = dir(list) if isinstance(item, list) else ()
    return {name for name in dir(item) if not name.startswith("_") and name not in inherited}


def test_the_reference_lists_exactly_the_names_of_the_package():
    classes = {name.removeprefix("ji.") for name in CLASSES if name.startswith("ji.")}
    assert set(map(name_in, FUNCTIONS)) | classes == set(ji.__all__) == public_names_of(ji)


@pytest.mark.parametrize("entry", FUNCTIONS, ids=name_in)
def test_a_function_has_its_documented_signature(entry):
    assert_as_documented(getattr(ji, name_in(entry)), entry)


@pytest.mark.parametrize("heading", CLASSES)
def test_an_object_has_its_documented_members_and_no_others(heading, held):
    name = heading.removeprefix("ji.")
    item, private = held[name], set(PRIVATE.get(name, "").split())
    assert public_names_of(item) - private == set(map(name_in, CLASSES[heading]))
    for entry in CLASSES[heading]:
        member = getattr(item, name_in(entry))
        assert inspect.ismethod(member) == ("(" in entry), entry
        if "(" in entry:
            assert_as_documented(member, entry)
    assert name == heading or type(item) is getattr(ji, name)


def test_every_object_has_a_docstring_and_a_short_repr(held):
    assert len(held) == len(CLASSES)
    for name, item in held.items():
        is_generated = dataclasses.is_dataclass(item) and type(item).__doc__.startswith(f"{name}(")
        assert type(item).__doc__ and not is_generated, name
        assert len(repr(item)) < 160 and " at 0x" not in repr(item), name


def test_the_objects_that_are_only_called_have_no_members():
    assert public_names_of(ji.expect()) == public_names_of(ji.Deferred(list)) == set()


def options_of(parser):
    actions = [x for x in parser._actions if x.option_strings and x.dest != "help"]
    assert not any(x.required or x.default not in (None, False, "==SUPPRESS==") for x in actions)
    return {f"{flag} {x.metavar or ''}".strip() for x in actions for flag in x.option_strings}


def test_each_command_has_its_documented_options_and_no_others():
    parser, for_pytest = make_parser(), pytest.Parser(_ispytest=True)
    pytest_plugin.pytest_addoption(for_pytest)
    (commands,) = (x.choices for x in parser._actions if x.dest == "command")
    found = {f"jaxinspect {name}": options_of(x) for name, x in commands.items()}
    found["jaxinspect"] = options_of(parser)
    found["pytest"] = {
        f"{flag} {option.attrs()['metavar']}"
        for option in for_pytest.getgroup("jaxinspect").options
        for flag in option.names()
    }
    assert found == {" ".join(usage[0].split()[:2]): set(options) for usage, options in COMMANDS}


def test_the_json_of_show_has_its_documented_keys_and_no_others(capsys):
    main(["show", SAMPLE, "--json"])
    report = json.loads(capsys.readouterr().out)
    rows = tables_in(ROOT / "docs/command-line.md")["show"]
    assert set(report) == {key for keys, _ in rows for key in keys}
    for keys, inner in rows:
        assert not inner or set(report[keys[0]][0]) == set(inner)
    assert set(report["traces"][0]["location"]) == {"file", "line", "function", "text"}


def test_the_json_of_diff_has_the_documented_attributes(capsys, tmp_path):
    with ji.record() as empty:
        pass
    empty.save(tmp_path / "empty.jir")
    main(["diff", str(tmp_path / "empty.jir"), SAMPLE, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert set(report) == {
        "differs",
        "not_compared",
        "changes",
        "figures",
        "new_findings",
        "resolved_findings",
    }
    assert set(report["changes"][0]) == set(CLASSES["Change"])
    assert set(report["figures"][0]) == set(CLASSES["Figure"])


def test_each_magic_takes_its_documented_options():
    shell = InteractiveShell.instance()
    try:
        shell.run_cell("%load_ext jaxinspect\nimport jax")
        for (usage,), options in MAGICS:
            for option in options or [""]:
                magic, _, rest = usage.replace("STATEMENT", "jax.numpy.sin(1.0)").partition(" ")
                body = "\npass" if magic.startswith("%%") else ""
                shell.run_cell(f"{magic} {option} {rest}{body}").raise_error()
                assert (shell.user_ns.pop("NAME", None) is not None) == ("NAME" in option), option
        told = re.findall(r"(?<![\w-])--?[a-z]+", shell.find_line_magic("jaxinspect").__doc__)
        assert {*told} <= {option.split()[0] for _, options in MAGICS for option in options}
    finally:
        shell.run_cell("%unload_ext jaxinspect")
        InteractiveShell.clear_instance()
