"""The one screen that sums up a simulation."""

import itertools
from collections.abc import Iterator

from rich.table import Table

from homebody.cli._output import console, print_json
from homebody.simulate.result import Protection, Result

_MEANING = {
    "enforced": "the kernel confined the business's code",
    "off": "this machine can't confine code (see `homebody doctor`)",
    "pooled": "one worker served many devices; real ones fork for each call",
    "strict": "a fresh process for each call",
    "enclave": "reports were encrypted to a key that two coordinators shared",
    "split": "two aggregators each summed one share of the reports, and added the full noise",
    "local": "each device added its own noise, and trusted nobody",
    "none": "there was no enclave to attest",
    "simulated": "this enclave protects nothing from its host",
    "snp": "an AMD SEV-SNP chip vouched for this enclave",
    "snp-test-root": "a test root vouched for this enclave, which proves nothing",
    "secret": "exact discrete Gaussian, from a key that is now deleted",
    "seeded": "anyone with the seed can remove it, so the result is not private",
}
_LOCAL = {"secret": "randomized answers, from keys that are now deleted"}


def show(result: Result, as_json: bool) -> None:
    if as_json:
        print_json(result)
        return
    out, privacy = console(), result.privacy
    out.print(
        f"{result.devices:,} devices, {result.events:,} events, {result.items:,} items, "
        f"in {result.seconds:.0f} s\n"
    )
    out.print(_quality(result))
    out.print("\nWhat the business saw", style="bold")
    for _, group in itertools.groupby(result.business_saw, lambda seen: seen.task):
        seen, *more = group
        reports = seen.reports + sum(each.reports for each in more)
        sums = f"{len(more) + 1:,} sums" if more else "one sum"
        out.print(
            f"  {seen.task}: {reports:,} encrypted reports of {seen.report_bytes:,} bytes,"
            f"\n  then {sums} of {seen.cells:,} cells, each with noise of σ = {seen.sigma:.3g}"
        )
    out.print("\nBudget spent, at most, by any device", style="bold")
    out.print(f"  ε = {privacy.epsilon:.3g} at δ = {privacy.delta:g} (ρ = {privacy.rho:.4g})")
    out.print("\nProtections", style="bold")
    out.print(_protections(result.protection))
    out.print()
    for warning in result.warnings:
        out.print(f"Warning: {warning}", style="yellow", soft_wrap=True)
    for note in result.notes:
        out.print(note, soft_wrap=True)


def _quality(result: Result) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(f"Quality, on {result.test_devices:,} test users")
    table.add_column("hit@10", justify="right")
    table.add_column("hit@1", justify="right")
    for name, hits in (
        (f"Private model (ε = {result.privacy.epsilon:.3g})", result.quality.private),
        ("Popularity, from the raw log", result.quality.popularity),
        ("Non-private model, from the raw log", result.quality.non_private),
    ):
        rates = ("-" if rate is None else f"{rate:.3f}" for rate in (hits.at10, hits.at1))
        table.add_row(f"  {name}", *rates)
    return table


def _protections(protection: Protection) -> Table:
    table = Table.grid(padding=(0, 2))
    for name, meaning in meanings(protection):
        table.add_row(f"  {name}", meaning)
    return table


def meanings(protection: Protection) -> Iterator[tuple[str, str]]:
    words = _MEANING | _LOCAL if protection.seal == "local" else _MEANING
    for name in protection.__struct_fields__:
        state = getattr(protection, name)
        yield name, f"{state}: {'; '.join(words[each] for each in state.split(' and '))}"
