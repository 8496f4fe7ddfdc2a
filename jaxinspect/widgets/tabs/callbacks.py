"""The Callbacks tab: each host callback, with a few of its calls."""

from collections.abc import Sequence

from ...model import Callback, Sample, Tensor
from ...render import tables, units
from ..catalog import Catalog, Json
from . import Report, Tab, for_recordings


def _data(report: Report) -> Json:
    return {"callbacks": [_callback(x, report.catalog) for x in report.subject.log.callbacks]}


def _callback(callback: Callback, catalog: Catalog) -> Json:
    return {
        "id": callback.id,
        "name": callback.name,
        "kind": callback.kind,
        "trace": callback.trace and callback.trace.id,
        "at": catalog.place(callback.location),
        "bindings": callback.bindings,
        "calls": callback.calls,
        "time": units.duration(callback.seconds),
        "signature": tables.callback_signature(callback),
        "arguments": catalog.types_by_path(_by_path(callback.argument_paths, callback.arguments)),
        "results": catalog.types_by_path(_by_path(callback.result_paths, callback.results)),
        "operands": [*map(str, callback.arguments)],
        "callsText": tables.calls_of(callback),
        "device": callback.device,
        "inlined": callback.inlined,
        "compiled": callback.compile_seconds and units.duration(callback.compile_seconds),
        "moved": _moved(callback),
        "rules": callback.rules,
        "passes": callback.passes,
        "errors": callback.errors,
        "samples": list(map(_sample, callback.samples)),
    }


def _by_path(paths: Sequence[str], tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return dict(zip(paths, tensors, strict=False))


def _moved(subject: Callback | Sample) -> str:
    if not (subject.bytes_in or subject.bytes_out):
        return ""
    return f"{units.size(subject.bytes_in)} in, {units.size(subject.bytes_out)} out"


def _sample(sample: Sample) -> Json:
    return {
        "call": sample.call,
        "role": sample.role,
        "time": units.duration(sample.seconds),
        "moved": _moved(sample),
        "arguments": list(sample.arguments.items()),
        "results": list(sample.results.items()),
        "error": sample.error,
    }


def _is_shown(report: Report, data: Json) -> bool:
    return for_recordings(report, data) and bool(data["callbacks"])


TAB = Tab("Callbacks", 60, _data, _is_shown)
