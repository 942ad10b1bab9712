"""The look that all pictures share. Nothing here touches pyplot or matplotlib's global settings."""

from io import BytesIO
from textwrap import fill

from matplotlib.axes import Axes
from matplotlib.figure import Figure

INK, MUTED, RULE = "#1f2933", "#66727f", "#dde2e7"
MODEL, RIVAL, HELPED, HARMED = "#1c64b4", "#c2701d", "#17795e", "#b93a32"
WIDE, NARROW = 7.6, 3.9  # Inches: for a page, and for a phone.


class Picture(Figure):
    """A figure that a notebook shows whether or not pyplot was imported."""

    def png(self) -> bytes:
        out = BytesIO()
        self.savefig(out, format="png", dpi=160, metadata={"Software": None})
        return out.getvalue()

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.png(), {"width": round(self.get_figwidth() * 96)}


def literal(text: str) -> str:
    """A user's text, which matplotlib must not read as mathematics."""
    return text.replace("$", r"\$")


def new_axes(
    title: str, x_label: str, y_label: str, width: float = WIDE, height: float = 3.9
) -> tuple[Picture, Axes]:
    figure = Picture(figsize=(width, height), layout="constrained", facecolor="white")
    axes = figure.subplots()
    title, x_label, y_label = (
        fill(title, round(9 * width)),
        fill(x_label, round(10 * width)),
        fill(y_label, 36),
    )
    figure.suptitle(literal(title), x=0.01, ha="left", color=INK, fontsize=12, fontweight="bold")
    axes.set_xlabel(literal(x_label), color=MUTED)
    axes.set_ylabel(literal(y_label), color=MUTED)
    axes.set_facecolor("white")
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, colors=MUTED, labelsize=9)
    axes.grid(color=RULE, linewidth=0.6)
    axes.set_axisbelow(True)
    return figure, axes
