"""The owner's controls: see, correct, limit, export and erase."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from homebody.core import budget, policy
from homebody.core.errors import InputError, Refused
from homebody.core.formats import decode, encode
from homebody.core.manifest import FACT
from homebody.core.rounds import Trust
from homebody.device import audit, holdings
from homebody.device.answers import MAX_FACT
from homebody.device.controls import DAY, Caps, Choices, Controls, Quotas, Ttls
from homebody.device.home import OWNER, Home
from homebody.device.serving import to_json

DELTA = 1e-6  # for showing ρ as ε

_FIELDS = {
    "consent": get_args(policy.Consent),
    "quotas": Quotas.__struct_fields__,
    "ttl_days": Ttls.__struct_fields__,
    "caps": Caps.__struct_fields__,
}


class Owner:
    """A `business` argument is one of its apps' names, or its key or the start of it."""

    def __init__(self, home: Home) -> None:
        self._home = home

    def show(self) -> dict[str, Any]:
        """What each business may read and holds, with counts in place of the logs."""
        return holdings.describe(self._home, whole=False)

    def export(self) -> dict[str, Any]:
        """Everything on the device, as JSON data."""
        trail = [holdings.entry(each) for each in self.audit()]
        return {
            **holdings.describe(self._home, whole=True),
            "budget": self.budget(),
            "audit": trail,
        }

    def declare(self, facts: Mapping[str, Any], ttl_days: float | None = None) -> None:
        """State facts, which outrank any inference. None withdraws one, and its inferences too."""
        if ttl_days is not None and not 0 < ttl_days <= 1e6:
            raise InputError(f"A fact's TTL must be above 0 days, not {ttl_days}.")
        for name in facts:
            if not re.fullmatch(FACT, name):
                raise InputError(f"{name!r} can't name a fact. Use a-z, 0-9, '_', '-' and '.'.")
        values = {n: v if v is None else to_json(v, n, MAX_FACT) for n, v in facts.items()}
        home = self._home
        home.store(OWNER).put("declared", "", values, ttl_days and ttl_days * DAY)
        for business in home.registry.all("key"):
            home.store(business).put("inferred", "", dict.fromkeys(facts))
        home.log("set", detail="facts")
        home.tidy(force=True)

    def set(
        self,
        business: str | None = None,
        *,
        consent: Mapping[str, bool] | None = None,
        ttl_days: Mapping[str, float] | None = None,
        caps: Mapping[str, float] | None = None,
        quotas: Mapping[str, float] | None = None,
    ) -> None:
        """Change the terms of one business, or of all, present and future. It holds at once."""
        given = {"consent": consent, "ttl_days": ttl_days, "caps": caps, "quotas": quotas}
        choices = _choices({group: dict(values) for group, values in given.items() if values})
        key = b"" if business is None else self._business(business)
        with self._home.db.transaction():
            old = self._home.registry.controls()
            if business is None:
                # A choice for everyone replaces earlier ones for single businesses.
                others = {name: _without(own, choices) for name, own in old.businesses.items()}
                new = replace(old, everyone=choices.over(old.everyone), businesses=others)
            else:
                own = choices.over(old.businesses.get(key.hex(), Choices()))
                new = replace(old, businesses=old.businesses | {key.hex(): own})
            changed = [
                f"{g}.{n} = {v}" for g, values in given.items() for n, v in (values or {}).items()
            ]
            self._save(new, ", ".join(changed), key)
        self._home.tidy(force=True)

    def set_child(self, child: bool) -> None:
        """A child's account allows no profiling and no upload."""
        self._change("account type", child=child)

    def set_policy(self, name: str, text: str | None) -> None:
        """Add Cedar rules beside the defaults. None removes them."""
        with self._home.db.transaction():
            policies = dict(self._home.registry.controls().policies)
            if text is not None:
                policies[name] = policy.check_rules(text)
            elif policies.pop(name, None) is None:
                raise InputError(f"There is no policy {name!r} (policies: {', '.join(policies)}).")
            self._change(f"policy {name}", policies=policies)

    def set_server(self, source: str | Path | None = None, trust: str | Path | None = None) -> None:
        """Where `sync` goes, and the trust file that says whose rounds to join."""
        if trust is not None:
            self._change("trust", trust=read_trust(Path(trust)))
        if source is not None:
            self._change("server", server=str(Path(source).absolute()))

    def erase(self, business: str | None = None) -> None:
        """Destroy one business's data, or all user data. Budgets and controls stay."""
        everyone = [OWNER, *holdings.businesses(self._home)]
        self._home.erase(everyone if business is None else [self._business(business)])

    def budget(self) -> list[dict[str, Any]]:
        """What each business has spent, in ρ and as ε at δ = 1e-6."""
        home, found = self._home, []
        for business, apps in holdings.businesses(home).items():
            year, instances = home.ledger.statement(business, home.now())
            caps = home.registry.terms(business).caps
            found.append(
                {
                    "business": business.hex(),
                    "apps": [app.name for app in apps],
                    **_spending(year, caps.business),
                    "instances": {n: _spending(u, caps.instance) for n, u in instances.items()},
                }
            )
        return found

    def audit(self) -> Iterator[audit.Entry]:
        return self._home.audit.entries()

    def audit_head(self) -> str:
        """The trail's signed head, to keep somewhere else."""
        return (self._home.audit.head() or b"").hex()

    def verify_audit(self, earlier_head: str | None = None) -> int:
        """The number of entries. Raises Refused if the trail was changed."""
        try:
            earlier = None if earlier_head is None else bytes.fromhex(earlier_head)
        except ValueError:
            earlier = b""
        if earlier == b"":
            raise InputError("That is not a signed head. Give the hex text that `audit` printed.")
        return self._home.audit.verify(earlier)

    def _change(self, what: str, **fields: Any) -> None:
        with self._home.db.transaction():
            self._save(replace(self._home.registry.controls(), **fields), what)

    def _save(self, controls: Controls, what: str, business: bytes = b"") -> None:
        try:
            decode(encode(controls), Controls)
        except Refused as refusal:
            raise InputError(f"Can't set the {what}: {refusal.__context__}.") from None
        self._home.registry.set("controls", "", encode(controls))
        self._home.audit.add(audit.Entry(int(self._home.now()), "set", business, detail=what))

    def _business(self, name: str) -> bytes:
        known = holdings.businesses(self._home)
        found = [key for key, apps in known.items() if any(app.name == name for app in apps)]
        found = found or [key for key in known if len(name) >= 6 and key.hex().startswith(name)]
        if len(found) != 1:
            names = ", ".join(app.name for apps in known.values() for app in apps) or "none"
            raise InputError(f"{name!r} names no one business here. Use an app's name ({names}).")
        return found[0]


def read_trust(path: Path) -> Trust:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Trust)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise InputError(f"Can't use the trust file {path}: {error}. Get a new copy.") from None


def _choices(given: dict[str, dict[str, Any]]) -> Choices:
    for group, values in given.items():
        for name, value in values.items():
            if name not in _FIELDS[group]:
                raise InputError(f"{group} has no {name!r}. Use: {', '.join(_FIELDS[group])}.")
            try:
                Controls(everyone=msgspec.convert({group: {name: value}}, Choices)).terms(b"")
            except msgspec.ValidationError as error:
                cause = str(error).partition(" - at")[0]
                raise InputError(f"{group}.{name} can't be {value!r}. {cause}.") from None
    return msgspec.convert(given, Choices)


def _without(own: Choices, replaced: Choices) -> Choices:
    pairs = zip(msgspec.structs.astuple(own), msgspec.structs.astuple(replaced), strict=True)
    return Choices(*({n: v for n, v in old.items() if n not in new} for old, new in pairs))


def _spending(units: int, cap: float) -> dict[str, float]:
    rho = budget.to_rho(units)
    epsilon = budget.epsilon_for(rho, DELTA)
    return {"rho": rho, "epsilon": epsilon, "cap": cap, "left": max(0.0, cap - rho)}
