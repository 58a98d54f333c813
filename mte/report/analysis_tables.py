"""An analysis as tables."""

from typing import Any

from mte.report.tables import Table

_MOST_CLASSES = 20
_CORRECTIONS = {"off": "uncorrected", "constant": "constant", "measured": "measured"}


def analysis_tables(analysis: dict[str, Any]) -> dict[str, Table]:
    """Those for which the analysis has figures."""
    tables, tokens = {}, analysis.get("tokens", {})
    if "knn" in tokens:
        tables["tokens"] = _tokens(tokens)
        tables["fusion"] = _fusion(tokens)
        tables["classes"] = _classes(tokens["knn_per_class"])
    if tokens:
        tables["cka"] = _cka(tokens)
    if by_block := analysis.get("position_correlation"):
        tables["position"] = Table(
            "Token–position correlation",
            ["block", *by_block],
            [["Pearson's r", *(f"{r:+.2f}" for r in by_block.values())]],
            note="Near −1, a block's tokens have learnt to cancel the position added to them.",
        )
    if shifts := analysis.get("shifts"):
        tables["shifts"] = Table(
            "Shifted images",
            ["pixels", "0", *shifts],
            [["k-NN", *(f"{score:.1f}" for score in (analysis["knn"], *shifts.values()))]],
            note="Test images move left, right, up or down; the bank stays.",
        )
    if analysis.get("sizes"):
        tables["sizes"] = _sizes(analysis)
    return tables


def _tokens(tokens: dict[str, Any]) -> Table:
    knn, nmi = tokens["knn"], tokens["nmi"]
    shades = zip(_ranked(list(knn.values())), _ranked(list(nmi.values())), strict=True)
    return Table(
        "Each token alone",
        ["token", "k-NN", "NMI"],
        [[name, f"{knn[name]:.1f}", f"{nmi[name]:.3f}"] for name in knn],
        note="NMI compares k-means clusters with the classes. Fused is all auxiliary tokens.",
        shades=[list(row) for row in shades],
    )


def _fusion(tokens: dict[str, Any]) -> Table:
    scores = [tokens["knn"]["global"], *tokens["knn_by_count"]]
    return Table(
        "Tokens fused",
        ["tokens", "global", *map(str, range(1, len(scores)))],
        [["k-NN", *(f"{score:.1f}" for score in scores)]],
        note="The fused tokens can teach the global token only if they do better than it.",
    )


def _classes(per_class: dict[str, dict[str, float]]) -> Table:
    names, note = list(per_class), "Tokens that are best at different classes add to each other."
    if len(names) > _MOST_CLASSES:
        spread = {name: max(row.values()) - min(row.values()) for name, row in per_class.items()}
        names = sorted(names, key=lambda name: -spread[name])[:_MOST_CLASSES]
        note = f"The {_MOST_CLASSES} of {len(per_class)} classes on which the tokens differ most."
    rows = [list(per_class[name].values()) for name in names]
    return Table(
        "k-NN by class",
        ["class", *per_class[names[0]]],
        [[name, *(f"{x:.0f}" for x in row)] for name, row in zip(names, rows, strict=True)],
        note=note,
        shades=[_ranked(row) for row in rows],
    )


def _cka(tokens: dict[str, Any]) -> Table:
    names, cka = tokens["names"], tokens["cka"]
    return Table(
        "CKA between tokens",
        ["token", *names],
        [[name, *(f"{x:.2f}" for x in row)] for name, row in zip(names, cka, strict=True)],
        note="At 1, two tokens hold the same features up to a rotation and a scale.",
        shades=[[x**3 for x in row] for row in cka],  # most of the interest lies near 1
    )


def _sizes(analysis: dict[str, Any]) -> Table:
    trained = str(analysis["image_size"][0])
    scores = {trained: {"off": analysis["knn"]}} | analysis["sizes"]
    sides = sorted(scores, key=int)
    return Table(
        "Other resolutions",
        ["pixels", *sides],
        [
            [label, *(f"{scores[s][kind]:.1f}" if kind in scores[s] else "–" for s in sides)]
            for kind, label in _CORRECTIONS.items()
            if any(kind in row for row in scores.values())
        ],
        note=f"k-NN, by the position table's variance correction. The bank stays at {trained}.",
    )


def _ranked(values: list[float]) -> list[float]:
    """From 0 for the least to 1 for the greatest."""
    low, high = min(values), max(values)
    return [(value - low) / (high - low) if high > low else 0 for value in values]
