"""The report's charts, as addresses that hold an SVG."""

import base64
import io
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_BLUE, _ORANGE, _GREY = "#0072b2", "#d55e00", "#767676"
_STYLE = {
    "font.size": 10.5,
    "text.parse_math": False,
    "svg.hashsalt": "visual-o1",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@contextmanager
def _axes(height: float) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        yield Figure((4.6, height), layout="constrained").subplots()


def _address(axes: Any) -> str:
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def gains(leads: dict[str, dict[str, Any]], reach: tuple[float, float]) -> str:
    """Each lead as a point with its interval. `reach` gives charts that stand side by side one scale."""
    with _axes(0.75 + 0.45 * len(leads)) as axes:
        for row, lead in enumerate(leads.values()):
            low, high = lead["ci"] or (0, 0)
            colour = _BLUE if low > 0 else _ORANGE if high < 0 else _GREY
            if lead["ci"]:
                axes.plot([100 * low, 100 * high], [row, row], color=colour, linewidth=2.5)
            axes.plot(100 * lead["difference"], row, "o", color=colour, markersize=8)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_yticks(range(len(leads)), [_in_two_lines(name) for name in leads])
        axes.set(xlabel="points gained", xlim=(100 * reach[0] - 4, 100 * reach[1] + 4), ylim=(len(leads) - 0.5, -0.5))
        return _address(axes)


def _in_two_lines(name: str) -> str:
    ours, over, theirs = name.rpartition(" over ")
    return f"{ours[:28]}\n{over.lstrip()}{theirs}"


def error_by_coverage(curve: Sequence[dict[str, float]], marks: dict[str, dict[str, Any]], limit: float | None) -> str:
    """The error at each threshold. `marks` are entries by name, each with its coverage, error and interval."""
    with _axes(2.9) as axes:
        coverages, errors = ([100 * point[key] for point in curve] for key in ("coverage", "error"))
        axes.plot(coverages, errors, color="#b0b0b0", label="any threshold")
        if limit is not None:
            axes.axhline(100 * limit, color=_ORANGE, linestyle="--", linewidth=1, label="your limit")
        for (name, mark), colour in zip(marks.items(), (_BLUE, "black"), strict=False):
            coverage = 100 * mark["coverage"]
            axes.plot(coverage, 100 * mark["error"], "o", color=colour, label=name[:32], clip_on=False)
            if mark["ci"]:
                axes.plot([coverage, coverage], [100 * end for end in mark["ci"]], color=colour, clip_on=False)
        axes.set(xlabel="rows answered, %", ylabel="wrong among those, %", xlim=(0, 100), ylim=(0, None))
        axes.legend(frameon=False, fontsize=9)
        return _address(axes)


def score_by_calls(
    points: Sequence[tuple[float, float, str]], named: Sequence[str], score: str, calls: str = "calls per row"
) -> str:
    """Points of calls, a score and a name. Those in `named` stand out."""
    with _axes(2.9) as axes:
        right = max(x for x, _, _ in points) or 1
        for x, y, name in points:
            colour, layer = (_BLUE, 3) if name in named else ("#b0b0b0", 2)
            axes.plot(x, 100 * y, "o", color=colour, zorder=layer, clip_on=False)
        for x, y, name in points:
            if name in named:
                side, offset = ("right", (-7, 2)) if x > 0.6 * right else ("left", (7, 2))
                if name == named[0]:  # below, so that two names at one place do not meet
                    offset = offset[0], -1
                label = textwrap.fill(name, 30, max_lines=2, placeholder="…")
                place = {"textcoords": "offset points", "ha": side, "va": "bottom" if offset[1] > 0 else "top"}
                axes.annotate(label, (x, 100 * y), offset, color=_BLUE, **place)
        axes.margins(y=0.2)
        axes.set(xlabel=calls, ylabel=score, xlim=(0, 1.05 * right))
        return _address(axes)
