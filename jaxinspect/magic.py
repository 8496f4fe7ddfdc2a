"""The `%jaxinspect` and `%%jaxinspect` magics."""

import ast
import keyword
import re
import sys
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import (
    Magics,
    line_cell_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)
from IPython.display import display

from .model.text import internal_error_text
from .packages import checked_packages
from .program import Program, inspect
from .pysource.frames import counted_as_users
from .recording import Recording, of_exception, record
from .render.rows import findings_text
from .widgets.showing import show

_USAGE = (
    "Use `%%jaxinspect [-o NAME]` above a cell, "
    "`%jaxinspect [-o NAME] STATEMENT`, `%jaxinspect [-o NAME] --grad f(x)`, "
    "`%jaxinspect on` or `%jaxinspect off`. `--packages a,b` makes those count as your own code."
)
_CELL_MAGIC = re.compile(r"%%jaxinspect(?:\s+(.*?))?\s*$")
_FLAG = re.compile(r"(-o\b|--\w[\w-]*|-[A-Za-z](?=\s+\w|$))[=\s]*")


@dataclass
class _Options:
    name: str | None = None
    is_grad: bool = False
    packages: tuple[str, ...] = ()
    statement: str = ""


def _parse(line: str) -> _Options:
    options, rest = _Options(), line.strip()
    while flag := _FLAG.match(rest):
        if flag[1] == "--grad":
            options.is_grad, rest = True, rest[flag.end() :]
            continue
        if flag[1] not in ("-o", "--output", "--packages"):
            raise UsageError(f"jaxinspect has no option {flag[1]}. {_USAGE}")
        name, rest = [*rest[flag.end() :].split(maxsplit=1), "", ""][:2]
        if flag[1] == "--packages":
            try:
                options.packages += checked_packages(name.split(","))
            except ValueError as error:
                raise UsageError(f"--packages: {error}") from None
            continue
        if not name.isidentifier() or keyword.iskeyword(name):
            got = f"got {name!r}" if name else "got nothing"
            raise UsageError(f"{flag[1]} takes a variable name, as in `-o recording`, but {got}.")
        options.name = name
    options.statement = "" if rest.startswith("#") else rest
    return options


@magics_class
class JaxinspectMagics(Magics):
    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._last: Recording | Program | None = None
        self._old_error: tuple[int, int] | None = None
        """What `_last_error` gave when `_last` was made."""
        self._is_on = self._is_watching = False
        self._packages: tuple[str, ...] = ()
        """Those of `%jaxinspect on`."""

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def jaxinspect(self, line: str, cell: str | None = None, local_ns: Any = None) -> Any:
        """Run code as usual, and show what JAX traced, compiled, cached and called back.

            %%jaxinspect [-o NAME]              the rest of this cell
            %jaxinspect [-o NAME] STATEMENT     one statement
            %jaxinspect [-o NAME] --grad f(x)   f's forward and backward passes, side by side
            %jaxinspect [-o NAME]               the last recording, or a later exception
            %jaxinspect on                      every cell, but only if it has an error or a warning
            %jaxinspect off

        With `-o`, the recording, or the adjoint Program of `--grad`, is kept in the variable NAME.
        With `--packages mylab,other`, those installed packages count as your own code.
        """
        __tracebackhide__ = True
        options = _parse(line) if cell is None else self._cell_options(line)
        if (word := options.statement.partition("#")[0].strip()) in ("on", "off"):
            if options.name or options.is_grad:
                raise UsageError(f"`%jaxinspect {word}` takes no option. {_USAGE}")
            self._packages = options.packages
            return self.switch(word == "on")
        if options.is_grad:
            with counted_as_users(options.packages):
                self._keep(self._adjoint(options.statement, local_ns))
                return self._show_last(options)
        if cell is None and not options.statement:
            self._look_at_last_error()
            return self._show_last(options)
        recording = self._begin(options)
        try:
            with recording:
                return self._execute(options.statement if cell is None else cell, local_ns)
        finally:
            self._after_cell(recording, recording._ipython_display_)

    def rewrite_cell(self, lines: list[str]) -> list[str]:
        """Turn a `%%jaxinspect` line into a statement, so that IPython itself runs the cell.

        Tracebacks, line numbers, `await` and the last expression then behave exactly as usual.
        """
        header = _CELL_MAGIC.match(lines[0]) if lines else None
        first = next((line for line in lines[1:] if line.strip()), "")
        if header is None or first.startswith(("%%", " ", "\t")):
            return lines
        magics = f"get_ipython().magics_manager.registry[{type(self).__name__!r}]"
        return [f"{magics}.watch_cell({header[1] or ''!r})  # {lines[0].strip()}\n", *lines[1:]]

    def watch_cell(self, line: str) -> None:
        recording = self._begin(self._cell_options(line))
        self._after_cell(recording, recording._ipython_display_)
        recording.__enter__()

    def switch(self, is_on: bool) -> None:
        if is_on != self._is_on:
            self._is_on, events = is_on, self.shell.events
            (events.register if is_on else events.unregister)("pre_run_cell", self._watch_quietly)
            if is_on:
                self._watch_quietly()

    def _watch_quietly(self, cell: Any = None) -> None:
        if self._is_watching or (cell and cell.raw_cell.lstrip().startswith("%%jaxinspect")):
            return
        recording, last, self._is_watching = record(packages=self._packages), self._last, True

        def speak() -> None:
            self._is_watching = False
            if not self._is_on:
                return
            # What a `%jaxinspect` line in the cell has found, that line shows.
            shown = self._last if self._last is not last else None
            said = {*map(repr, shown.findings)} if isinstance(shown, Recording) else set()
            grave = [
                x for x in recording.findings if x.is_at_least("warning") and repr(x) not in said
            ]
            if not (shown or recording._log.is_empty):
                self._keep(recording)
            if grave:
                show(replace(recording._subject(), text_twin=findings_text(grave)))

        self._after_cell(recording, speak)
        recording.__enter__()

    def _cell_options(self, line: str) -> _Options:
        options = _parse(line)
        if unknown := "--grad" if options.is_grad else options.statement:
            raise UsageError(f"%%jaxinspect does not take {unknown!r}. {_USAGE}")
        return options

    def _begin(self, options: _Options) -> Recording:
        self._keep(recording := record(packages=options.packages))
        if options.name:
            self.shell.user_ns[options.name] = recording
        return recording

    def _adjoint(self, statement: str, local_ns: Any) -> Program:
        """Evaluate a call's function and arguments, and differentiate it in its first argument."""
        __tracebackhide__ = True
        try:
            call = ast.parse(statement, mode="eval").body
        except SyntaxError:
            call = None
        if not isinstance(call, ast.Call):
            raise UsageError(
                f"--grad needs one call, as in `--grad loss(params, x)`, but got {statement!r}."
            )
        gather = ast.parse("lambda *args, **kwargs: (args, kwargs)", mode="eval").body
        parts = ast.unparse(ast.Call(gather, [call.func, *call.args], call.keywords))
        args, kwargs = self._execute(parts, local_ns)
        return inspect(*args, **kwargs).adjoint()

    def _keep(self, made: Recording | Program) -> None:
        self._last, self._old_error = made, _last_error()

    def _look_at_last_error(self) -> None:
        """As `%debug` does, take up an exception that came after the last recording."""
        error = getattr(sys, "last_value", None)
        if error is None or _last_error() == self._old_error or isinstance(error, UsageError):
            return
        if (explained := of_exception(error)).findings:
            self._keep(explained)
            return
        below = " Below is the last recording, which is older." if self._last else ""
        why = "did not pass through JAX" if isinstance(error, Exception) else "is not an error"
        print(f"The last exception, {type(error).__name__}, {why}.{below}")

    def _show_last(self, options: _Options) -> None:
        if self._last is None:
            raise UsageError(f"Nothing has been recorded yet. {_USAGE}")
        if options.name:
            self.shell.user_ns[options.name] = self._last
        display(self._last)

    def _after_cell(self, recording: Recording, show: Callable[[], None]) -> None:
        """End the recording with the cell, and `show` it below the cell's result or traceback."""
        events, depth = self.shell.events, 0
        # A widget's messages cause these events too, and JupyterLab sends them to other threads.
        thread = threading.current_thread()

        def nested_cell_begins() -> None:
            nonlocal depth
            depth += threading.current_thread() is thread

        def cell_ends() -> None:
            nonlocal depth
            if threading.current_thread() is not thread:
                return
            if depth:
                depth -= 1
                return
            events.unregister("pre_execute", nested_cell_begins)
            events.unregister("post_execute", cell_ends)
            error = getattr(self.shell.last_execution_result, "error_in_exec", None)
            try:
                recording.__exit__(error and type(error), error, error and error.__traceback__)
                if self._last is recording:
                    self._keep(recording)
                show()
            except Exception as error:
                warnings.warn(internal_error_text("drawing the panel", error), RuntimeWarning, 1)

        events.register("pre_execute", nested_cell_begins)
        events.register("post_execute", cell_ends)

    def _execute(self, code: str, local_ns: Any) -> Any:
        """Run `code` where the magic stands, and return its last expression."""
        __tracebackhide__ = True
        shell = self.shell
        source = shell.transform_cell(code)
        filename = shell.compile.cache(source, _running_cell_number(shell), raw_code=code)
        module = shell.transform_ast(shell.compile.ast_parse(source, filename))
        last = module.body.pop() if module.body and isinstance(module.body[-1], ast.Expr) else None
        exec(shell.compile(module, filename, "exec"), shell.user_global_ns, local_ns)
        if last is None:
            return None
        expression = shell.compile(ast.Expression(last.value), filename, "eval")
        return eval(expression, shell.user_global_ns, local_ns)


def _last_error() -> tuple[int, int]:
    """Tells one exception from the next. To hold it would keep all its frames' arrays alive."""
    return id(getattr(sys, "last_value", None)), id(getattr(sys, "last_traceback", None))


def _running_cell_number(shell: Any) -> int:
    # IPython versions differ on whether `execution_count` has moved on by now.
    return max(len(shell.history_manager.input_hist_raw) - 1, 1)


def load(shell: Any) -> None:
    unload(shell)
    magics = JaxinspectMagics(shell)
    shell.register_magics(magics)
    shell.input_transformers_cleanup.append(magics.rewrite_cell)


def unload(shell: Any) -> None:
    if magics := shell.magics_manager.registry.pop(JaxinspectMagics.__name__, None):
        magics.switch(False)
        shell.input_transformers_cleanup.remove(magics.rewrite_cell)
        for kind in ("line", "cell"):
            shell.magics_manager.magics[kind].pop("jaxinspect", None)
