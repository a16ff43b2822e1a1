"""matplotlib, which is imported only when something is drawn."""

from typing import Any

from kernelgen.errors import ArgumentError, import_optional


def axes(ax: Any, width: float, height: float) -> Any:
    if ax is None:
        pyplot = import_optional("matplotlib.pyplot", "notebooks")
        ax = pyplot.subplots(figsize=(width, height), layout="constrained")[1]
    if not hasattr(ax, "spines"):
        raise ArgumentError(f"ax must be one of matplotlib's Axes, not {ax!r:.60}.")
    ax.spines[["top", "right"]].set_visible(False)
    return ax
