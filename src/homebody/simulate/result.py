"""What a simulation reports."""

from typing import Any, Literal

import msgspec

from homebody.core.formats import Record


class Privacy(Record, frozen=True):
    """The most that any device's ledger shows."""

    epsilon: float
    delta: float
    rho: float


class Protection(Record, frozen=True):
    """Which protections were real."""

    sandbox: Literal["enforced", "off"]
    isolation: Literal["pooled", "strict"]
    seal: str
    attestation: str
    noise: Literal["secret", "seeded"]


class Seen(Record, frozen=True):
    """All that the business saw of one round: sealed reports, and then one noised sum."""

    task: str
    reports: int
    report_bytes: int
    cells: int
    sigma: float


class Hits(Record, frozen=True, rename={"at10": "hit@10", "at1": "hit@1"}):
    """How often a held-out item was ranked in the top 10, or first. None without test users."""

    at10: float | None
    at1: float | None


class Quality(Record, frozen=True):
    private: Hits
    popularity: Hits
    non_private: Hits


class Result(Record, frozen=True):
    devices: int
    test_devices: int
    events: int
    items: int
    rounds: int
    reports: int
    seconds: float
    warnings: list[str]
    notes: list[str]
    privacy: Privacy
    protection: Protection
    quality: Quality
    business_saw: list[Seen]

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return dict(msgspec.to_builtins(self))


class Version(Record, frozen=True):
    """The model after a round, and the most that any device had paid for it."""

    round: int
    reports: int
    epsilon: float
    rho: float
    metrics: dict[str, float | None]  # None in place of NaN or an infinity
    file: str | None  # inside the run's folder


class Trained(Record, frozen=True):
    app: str
    task: str
    devices: int
    events: int
    rounds: int
    reports: int
    report_bytes: int  # of the largest
    zero_reports: int
    seconds: float
    warnings: list[str]
    privacy: Privacy
    protection: Protection
    curve: list[Version]
    inputs: dict[str, str]  # what a resumed run must have too

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return dict(msgspec.to_builtins(self))
