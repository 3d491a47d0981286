"""Shows a training run: a line for each round as it ends, and then the learning curve."""

from pathlib import Path

from rich.table import Table

from homebody.cli._output import console, print_json, remark
from homebody.cli._screen import _protections, conclude, label
from homebody.simulate.result import Trained, Version, metric_names

_ROWS, _COLUMNS, _BAR = 12, 4, 16


def announce(version: Version, rounds: int) -> None:
    metrics = "".join(
        f", {label(n)} {_figure(version.metrics[n])}" for n in metric_names([version])
    )
    remark(
        f"Round {version.round} of {rounds}: {version.reports:,} reports, "
        f"ε = {version.epsilon:.3g} so far{metrics}"
    )


def show(result: Trained, folder: Path | None, as_json: bool) -> None:
    if as_json:
        print_json(result)
        conclude(result, folder, remark)
        return
    out, privacy = console(), result.privacy
    out.print(
        f"{result.app}/{result.task}: {result.devices:,} devices, {result.rounds:,} rounds, "
        f"{result.reports:,} reports of {result.report_bytes:,} bytes, in {result.seconds:.0f} s\n"
    )
    out.print("Learning curve, from noised sums", style="bold")
    out.print(_curve(result.curve))
    out.print("\nBudget spent, at most, by any device", style="bold")
    out.print(f"  ε = {privacy.epsilon:.3g} at δ = {privacy.delta:g} (ρ = {privacy.rho:.4g})")
    out.print("\nProtections", style="bold")
    out.print(_protections(result.protection))
    out.print()
    for warning in result.warnings:
        out.print(f"Warning: {warning}", style="yellow", soft_wrap=True)
    out.print(f"Saved in {folder}." if folder else "Add --out DIR to save it.", soft_wrap=True)
    conclude(result, folder, print)


def _curve(curve: list[Version]) -> Table:
    """Evenly spaced rounds, with bars for the loss or else the first metric."""
    names = metric_names(curve)[:_COLUMNS]
    places = sorted({round(row * (len(curve) - 1) / (_ROWS - 1)) for row in range(_ROWS)})
    shown = [curve[place] for place in places]
    heights = [max(v.metrics.get(names[0]) or 0, 0) if names else 0 for v in shown]
    table = Table(box=None, pad_edge=False)
    for name in ("  round", "reports", "ε", *map(label, names)):
        table.add_column(name, justify="right")
    table.add_column(label(names[0]) if names else "")
    for version, height in zip(shown, heights, strict=True):
        figures = (_figure(version.metrics.get(name)) for name in names)
        bar = "█" * round(_BAR * (height / (max(heights) or 1)))
        table.add_row(
            str(version.round), f"{version.reports:,}", f"{version.epsilon:.3g}", *figures, bar
        )
    return table


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"
