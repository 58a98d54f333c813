"""The look that all plots share."""

from contextlib import AbstractContextManager
from typing import Any

import matplotlib

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#333333")
MUTED = "#8a8f98"

_SETTINGS: Any = {
    "text.parse_math": False,  # a dollar sign in a name is only that
    "text.usetex": False,
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "mte",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED,
    "axes.labelcolor": "#555a63",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "xtick.color": "#555a63",
    "ytick.color": "#555a63",
    "grid.color": "#e8eaed",
    "legend.frameon": False,
}


def plot_style() -> AbstractContextManager[Any]:
    return matplotlib.rc_context(_SETTINGS)
