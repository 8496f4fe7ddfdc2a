"""How near each part of a profiled program comes to what its device can do."""

from dataclasses import dataclass, field
from typing import Any

from .location import Location
from .text import for_stdout, printable
from .timings import Profile, precise

_ROWS_PRINTED = 10
_MOST_UNCOUNTED = 0.5
_PREFIXES = ("", "k", "M", "G", "T", "P")


def rate_text(per_second: float, unit: str) -> str:
    """To three figures and in powers of 1,000, as data sheets have it: `41.2 GB/s`."""
    rounded = float(f"{per_second:.3g}")
    power = sum(rounded >= 1000**n for n in range(1, len(_PREFIXES)))
    return f"{rounded / 1000**power:.3g} {_PREFIXES[power]}{unit}/s"


@dataclass(frozen=True, slots=True)
class Throughput:
    """The work of a box or a line in one run, against the limits of its device."""

    name: str
    location: Location | None
    node: int | None
    """Its slowest node."""
    seconds: float
    flops: float
    nbytes: float
    """Read and written by its kernels. What stays inside a fusion does not count."""
    compute_s: float
    """How long its FLOPs would take at the rate of a large product."""
    memory_s: float
    """How long its bytes would take at the rate of a large copy."""
    uncounted_s: float
    """Its time in operations whose work is not known, such as foreign kernels and collectives."""

    @property
    def flops_per_s(self) -> float:
        return self.flops / self.seconds if self.seconds else 0.0

    @property
    def bytes_per_s(self) -> float:
        return self.nbytes / self.seconds if self.seconds else 0.0

    @property
    def bound(self) -> str | None:
        """The nearer limit, "compute" or "memory". None if most of its work is not known."""
        if self.uncounted_s >= _MOST_UNCOUNTED * self.seconds or not (self.flops or self.nbytes):
            return None
        return "compute" if self.compute_s > self.memory_s else "memory"

    @property
    def of_limit(self) -> float | None:
        """The fraction of that limit that it reaches. Arrays that stay in a cache can pass 1."""
        return max(self.compute_s, self.memory_s) / self.seconds if self.bound else None

    def __repr__(self) -> str:
        verdict = f"{self.of_limit:.0%} of the {self.bound} limit" if self.bound else "not known"
        return printable(f"<Throughput of {self.name}: {verdict}>")


@dataclass(eq=False, repr=False)
class Roofline:
    """The rates of a profile's boxes and lines, beside those that were measured for its device.

        roofline = program.profile().roofline
        print(roofline.by_box[0].bound, roofline.by_box[0].of_limit)

    On several devices, work and time are summed over them, so a rate is that of one.
    """

    profile: Profile
    flops_per_s: dict[str, float]
    """What a large matrix product reaches, for each dtype that the program multiplies in."""
    bytes_per_s: float
    """What a large copy reaches, counting both what it reads and what it writes."""
    whole: Throughput
    by_box: list[Throughput] = field(default_factory=list)
    by_line: list[Throughput] = field(default_factory=list)

    @property
    def heading(self) -> str:
        products = (f"{rate_text(x, 'FLOP')} in {name}" for name, x in self.flops_per_s.items())
        return (
            f"On {self.profile.device.partition('+')[0]}, a large product reaches "
            f"{' and '.join(products)}, and a large copy {rate_text(self.bytes_per_s, 'B')}."
        )

    @for_stdout
    def __str__(self) -> str:
        lines = [self.heading, f"{'time':>9} {'arithmetic':>14} {'traffic':>11}  {'bound':<14}"]
        lines.append(_row(self.whole, "the whole run"))
        for rows, noun in ((self.by_box, "boxes"), (self.by_line, "lines")):
            for x in rows[:_ROWS_PRINTED]:
                source = x.location.text if x.location and rows is self.by_line else ""
                lines.append(_row(x, f"{x.name}  {source}"[:64]))
            if len(rows) > _ROWS_PRINTED:
                lines.append(f"… and {len(rows) - _ROWS_PRINTED:,} more {noun}")
        return "\n".join(printable(x.rstrip()) for x in lines)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))

    def __repr__(self) -> str:
        return printable(f"<Roofline of {self.profile.name} on {self.profile.device}>")


def _row(x: Throughput, text: str) -> str:
    rates = (rate_text(x.flops_per_s, "FLOP"), rate_text(x.bytes_per_s, "B")) if x.bound else "??"
    verdict = f"{x.bound:<7} {x.of_limit:4.0%}" if x.bound else "not known"
    return f"{precise(x.seconds):>9} {rates[0]:>14} {rates[1]:>11}  {verdict:<14} {text}"
