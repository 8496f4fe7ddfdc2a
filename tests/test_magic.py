import re
import threading

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from jaxinspect.hooks import events
from jaxinspect.live import Live


@pytest.fixture
def shell():
    shell = InteractiveShell.instance(
        config=Config(HistoryManager={"hist_file": ":memory:"}), colors="nocolor"
    )
    shell.run_cell("%load_ext jaxinspect", store_history=True)
    shell.run_cell(
        "import jax, jax.numpy as jnp\ndouble = jax.jit(lambda x: x * 2)", store_history=True
    )
    yield shell
    shell.run_cell("%unload_ext jaxinspect")
    InteractiveShell.clear_instance()


def run(shell, cell):
    return shell.run_cell(cell, store_history=True)


def test_variables_persist_and_the_last_expression_shows_before_the_summary(shell, capsys):
    result = run(shell, "%%jaxinspect -o rec\ny = double(2.0)\nfloat(y) + 1")

    out = capsys.readouterr().out
    assert result.result == 5
    assert shell.user_ns["y"] == 4
    assert out.index("5.0") < out.index("1 trace · 1 compile")
    assert str(shell.user_ns["rec"].traces[0].location) == "In[3]:2"
    assert str(shell.user_ns["rec"].traces[0].graph.nodes[0].location) == "In[2]:2"
    assert shell.user_ns["rec"].traces[0].location.lines[0] == "%%jaxinspect -o rec\n"


def test_an_exception_is_shown_as_usual_with_the_summary(shell, capsys):
    result = run(
        shell,
        "%%jaxinspect -o rec\n@jax.jit\ndef f(x):\n    return x.sum() + missing\nf(jnp.ones(2))",
    )

    out = capsys.readouterr().out
    assert isinstance(result.error_in_exec, NameError)
    assert "---> 5 f(jnp.ones(2))" in re.sub(r"\x1b\[[\d;]*m", "", out)
    assert "magic.py" not in out
    assert out.index("NameError") < out.index("1 error")
    assert shell.user_ns["rec"].traces[0].error_location.line == 4


def test_the_recording_ends_with_its_cell(shell):
    run(shell, "%%jaxinspect -o rec\nget_ipython().run_cell('1')\ndouble(1.0)")
    run(shell, "double(1.0)")
    assert [entry.hits for entry in shell.user_ns["rec"].cache_entries] == [0, 0]


def test_a_widgets_message_on_another_thread_does_not_end_the_recording(shell):
    def answer_a_message():
        thread = threading.Thread(target=shell.events.trigger, args=["post_execute"])
        thread.start()
        thread.join()

    shell.user_ns["answer_a_message"] = answer_a_message
    run(shell, "%%jaxinspect -o rec\nanswer_a_message()\ndouble(1.0)")
    assert len(shell.user_ns["rec"].traces) == 1


def test_await_a_semicolon_and_other_magics_work_as_usual(shell, capsys):
    run(
        shell, "%%jaxinspect\nimport asyncio\nawait asyncio.sleep(0)\n%time y = double(3.0)\n12345;"
    )
    assert shell.user_ns["y"] == 6
    assert "12345" not in capsys.readouterr().out


def test_the_line_magic_returns_a_value_or_assigns(shell):
    assert run(shell, "%jaxinspect -o rec double({'a': 1.5}['a'])").result == 3
    assert str(shell.user_ns["rec"].traces[0].location) == "In[3]:1"
    run(shell, "n = 2.0")
    run(shell, "%jaxinspect y = double(n) - len('{n}$n')")
    assert shell.user_ns["y"] == -1
    assert run(shell, "%jaxinspect -double(n)").result == -4


def test_the_line_magic_sees_local_variables(shell):
    assert run(shell, "def f(z):\n    y = %jaxinspect double(z)\n    return y\nf(4.0)").result == 8


def test_the_cell_magic_can_be_called_or_stacked(shell):
    assert shell.run_cell_magic("jaxinspect", "-o rec", "a = 1.0\ndouble(a)") == 2
    assert len(shell.user_ns["rec"].traces) == 1
    run(shell, "%%jaxinspect -o stacked\n%%time\nb = double(1.0)")
    assert shell.user_ns["b"] == 2
    assert shell.user_ns["stacked"].cache_entries[0].hits == 1


def test_the_bare_magic_shows_the_last_recording_again(shell, capsys):
    run(shell, "%jaxinspect")
    assert "Nothing has been recorded yet" in capsys.readouterr().err
    run(shell, "%jaxinspect double(1.0);")
    capsys.readouterr()
    run(shell, "%jaxinspect -o last")
    assert "1 trace · 1 compile" in capsys.readouterr().out
    assert len(shell.user_ns["last"].traces) == 1


def test_a_cell_with_no_jax_says_so_in_one_line(shell, capsys):
    run(shell, "%%jaxinspect\nx = 1")
    (line,) = capsys.readouterr().out.splitlines()
    assert "no JAX activity" in line


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("--out rec", "no option --out. Use `%%jaxinspect"),
        ("-x", "no option -x"),
        ("-o", "-o takes a variable name, as in `-o recording`, but got nothing"),
        ("-o 2fast", "but got '2fast'"),
        ("-o class", "but got 'class'"),
        ("rec", "does not take 'rec'"),
        ("--grad", "does not take '--grad'"),
    ],
)
def test_a_wrong_flag_is_named_and_the_cell_does_not_run(header, message, shell, capsys):
    run(shell, f"%%jaxinspect {header}\nran = True")
    assert message in capsys.readouterr().err
    assert "ran" not in shell.user_ns


def test_reloading_the_extension_records_once(shell, capsys):
    run(shell, "%reload_ext jaxinspect")
    run(shell, "%%jaxinspect\ndouble(1.0);")
    assert capsys.readouterr().out.count("1 trace ·") == 1


def test_grad_shows_both_passes_and_keeps_the_adjoint(shell, capsys):
    run(shell, "def loss(w, *, scale):\n    return jnp.sum(jnp.sin(w)) * scale")
    run(shell, "%jaxinspect -o adjoint --grad loss(*[jnp.zeros(2)], scale=3.0)")

    assert "sin → f32[2] ⇄ ∂ 1 op, saves 8 B  In[3]:2" in capsys.readouterr().out
    assert run(shell, "adjoint(jnp.zeros(2), scale=3.0).tolist()").result == [3, 3]


@pytest.mark.parametrize("statement", ["", "double", "y = double(1.0)"])
def test_grad_needs_a_call(statement, shell, capsys):
    run(shell, f"%jaxinspect --grad {statement}")
    assert "--grad needs one call, as in `--grad loss(params, x)`" in capsys.readouterr().err


@pytest.mark.parametrize("magic", ["%%jaxinspect\n", "%jaxinspect on\n", "%jaxinspect "])
def test_the_checks_are_given_the_cells_exception(magic, shell, monkeypatch):
    errors, stop = [], Live.stop
    monkeypatch.setattr(Live, "stop", lambda live, error: errors.append(error) or stop(live, error))
    result = run(shell, f"{magic}1 / 0")
    run(shell, "%%jaxinspect\n1")
    assert errors == [result.error_in_exec, None]


BRANCH = "jax.jit(lambda x: x if x > 0 else -x)(1.0)"


def test_on_speaks_only_of_a_cell_with_a_fault_until_off(shell, capsys):
    run(shell, "%jaxinspect on")
    run(shell, "%jaxinspect on  # again")
    assert run(shell, "y = double(2.0)").success
    assert capsys.readouterr().out == ""

    run(shell, BRANCH)
    out = capsys.readouterr().out
    assert out.count("Fix: ") == 1 and "In[6]:1" in out[out.rindex("\nerror: ") :]

    run(shell, "%jaxinspect off")
    run(shell, BRANCH)
    assert "Fix: " not in capsys.readouterr().out
    assert events.listeners() == ()


@pytest.mark.parametrize(
    "cell", ["%%jaxinspect\n{}", "%jaxinspect {}", "get_ipython().run_cell({!r});"]
)
def test_on_says_a_finding_once(cell, shell, capsys):
    run(shell, "%jaxinspect on")
    run(shell, cell.format(BRANCH))
    assert capsys.readouterr().out.count("Fix: ") == 1


def test_the_bare_magic_shows_the_last_watched_cell_that_used_jax(shell, capsys):
    for cell in ("%jaxinspect on", "y = double(2.0)", "z = 1", "%jaxinspect"):
        run(shell, cell)
    assert "1 trace · 1 compile" in capsys.readouterr().out


def test_unloading_the_extension_turns_it_off(shell):
    for cell in ("%jaxinspect on", "%reload_ext jaxinspect", "from jaxinspect.hooks import events"):
        run(shell, cell)
    assert run(shell, "events.listeners()").result == ()


def test_on_takes_no_option(shell, capsys):
    run(shell, "%jaxinspect -o rec on")
    assert "`%jaxinspect on` takes no option" in capsys.readouterr().err


def test_packages_count_as_the_users_own_in_that_cell(shell):
    cell = "import optax\njax.jit(lambda x: optax.l2_loss(x))(1.0)"
    run(shell, f"%%jaxinspect --packages optax -o own\n{cell}")
    run(shell, f"%%jaxinspect -o other\n{cell}")
    own, other = (shell.user_ns[x].traces[0].graph.nodes[-1].location for x in ("own", "other"))
    assert (own.function, other.function) == ("l2_loss", "<lambda>")
    assert "optxa" in str(run(shell, "%jaxinspect --packages optxa 1").error_in_exec)
