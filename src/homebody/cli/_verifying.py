"""Gathers proofs for `homebody verify`, has `core.receipts` check them, and says what held."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from homebody import inputs
from homebody.core import checker, receipts, rounds, values
from homebody.core.errors import InputError, Refused
from homebody.core.formats import decode
from homebody.core.graph import Output
from homebody.core.trust import Trust
from homebody.device.disk import write_whole
from homebody.server import releases

if TYPE_CHECKING:
    from homebody.business import Business


class _Figures(msgspec.Struct):
    """Part of a fetched release."""

    name: str
    seal: str
    attestation: str
    rounds: dict[str, str]
    value: Any


class Audit:
    """Every method raises at the first check that fails."""

    def __init__(self, trust: Trust | None, business: "Business | None") -> None:
        self._trust, self._business = trust, business
        self.proofs: dict[str, receipts.Proof] = {}
        self._receipts: dict[str, receipts.Receipt] = {}
        self._compared: dict[str, bool] = {}  # by output: whether it is a release as it stands
        self._head: receipts.Head | None = None
        self._earlier: receipts.Head | None = None

    def add_file(self, path: Path) -> None:
        with receipts.step("proof"):
            proof = decode(inputs.read(path, inputs.SAVED), receipts.Proof)
        self._add(proof, None)

    def add_round(self, round_id: str) -> rounds.Descriptor:
        return self._add(self._server.proof(round_id), bytes.fromhex(round_id))

    def add_task(self, task_id: str, number: int | None) -> None:
        """The rounds of one repeat, and its outputs as the server gives them now."""
        task = self._server.task(task_id, repeats=0)
        number = task["number"] - 1 if number is None else number
        if not 0 <= number < task["number"]:
            raise Refused("not-released", f"The task has {task['number']} complete repeats. Wait.")
        for round_ in self._server.task(task_id, number, repeats=1)["rounds"]:
            it = self.add_round(round_["id"])
            asked = (task["app"], task["task"], task["instance"], number)
            with receipts.step("offer"):
                if (it.app, it.task, it.instance, it.number) != asked:
                    raise Refused("wrong-round", "The round belongs to another task or repeat.")
        with receipts.step("proof"):
            found = [each.round.descriptor for each in self._receipts.values()]
            if not found or sorted(it.step for it in found) != _server_exits(found[0]):
                raise Refused("missing-round", "The server did not show each of the task's rounds.")
        for output in _outputs(found[0]):
            fetched = self._server.release(task_id, output, number)
            self._compare(msgspec.json.encode(fetched), output)

    def compare_file(self, path: Path) -> None:
        self._compare(inputs.read(path, inputs.SAVED), None)

    def check_log(self, head_file: Path | None) -> None:
        """The log that the server shows to everyone grew from each proof's, and the saved one."""
        olds = [proof.head for proof in self.proofs.values()]
        if head_file and head_file.exists():
            try:
                self._earlier = inputs.read_json(head_file, receipts.Head)
            except ValueError:
                raise InputError(f"{head_file} is not a saved head. Name another file.") from None
            olds.append(self._earlier)
        with receipts.step("consistency"):
            head = self._server.log(0)[0]
            for old in olds:
                receipts.check_growth(old, head, self._server.log(old.size, head.size)[1])
        self._head = head
        if head_file:
            write_whole(head_file, msgspec.json.encode(head))

    def summary(self) -> dict[str, object]:
        return {
            "rounds": [_facts(each, self.proofs[id]) for id, each in self._receipts.items()],
            "figures_match": [name for name, same in self._compared.items() if same],
            "figures_not_compared": [name for name, same in self._compared.items() if not same],
            "log_size": self._head and self._head.size,
            "grew_from": self._earlier and self._earlier.size,
        }

    def lines(self) -> Iterator[str]:
        for round_id, receipt in self._receipts.items():
            it = receipt.round.descriptor
            yield f"Round {round_id}\n  of {it.app}/{it.task}, repeat {it.number}, step {it.step}"
            yield from (f"  {line}" for line in _protections(receipt))
            yield f"  The release is entry {self.proofs[round_id].index:,} of the log."
        for name, same in self._compared.items():
            yield (
                f"The figures of '{name}' are those of the round's release."
                if same
                else f"NOT CHECKED: '{name}' is the server's own work on the release."
            )
        if self._head is None:
            yield "NOT CHECKED: that the proof's log is the one that the server shows."
        elif self._earlier is None:
            yield "The server shows that log. No earlier head was saved to compare: use --head."
        else:
            yield "The server shows that log, and has only added to it since the saved head."

    @property
    def _server(self) -> "Business":
        assert self._business  # the command refuses what needs a server without one
        return self._business

    def _add(self, proof: receipts.Proof, round_id: bytes | None) -> rounds.Descriptor:
        receipt = receipts.verify(proof, self._trust, round_id)
        self.proofs[receipt.round.id.hex()], self._receipts[receipt.round.id.hex()] = proof, receipt
        return receipt.round.descriptor

    def _compare(self, data: bytes, name: str | None) -> None:
        """The verified graph, and not the label, decides whether an output should match."""
        with receipts.step("figures"):
            try:
                said = msgspec.json.decode(data, type=_Figures)
            except (msgspec.DecodeError, ValueError, RecursionError):
                raise Refused("malformed", "That is no release. Fetch it as JSON.") from None
            if name not in (None, said.name) or not self._receipts.keys() <= {
                *said.rounds.values()
            }:
                raise Refused("wrong-round", "The figures are of another round or output.")
            self._compared[said.name] = False
            for round_id, receipt in self._receipts.items():
                it = receipt.round.descriptor
                if (
                    said.name not in _outputs(it)
                    or it.exit.seal not in said.seal.split("+")
                    or (
                        receipt.signed
                        and receipt.round.attestation not in said.attestation.split("+")
                    )
                ):
                    raise Refused("wrong-label", "The figures' label is not the round's.")
                if _outputs(it)[said.name] == it.step and it.exit.band == (1,):
                    signed = values.to_json(releases.read(it, self.proofs[round_id].release))
                    if msgspec.json.decode(signed) != said.value:
                        raise Refused("wrong-figures", f"'{said.name}' is not what was released.")
                    self._compared[said.name] = True


def _outputs(it: rounds.Descriptor) -> dict[str, str]:
    """Each output's input."""
    outputs = (step for step in it.graph.steps if isinstance(step, Output))
    return {step.name: step.input for step in outputs if step.to in ("business", "content")}


def _server_exits(it: rounds.Descriptor) -> list[str]:
    return sorted(name for name, each in checker.check(it.graph).exits.items() if not each.to_host)


def _facts(receipt: receipts.Receipt, proof: receipts.Proof) -> dict[str, object]:
    it = receipt.round.descriptor
    return {
        "id": receipt.round.id.hex(),
        "business": it.business.hex(),
        **{name: getattr(it, name) for name in ("app", "task", "instance", "number", "step")},
        "seal": it.exit.seal,
        "attestation": receipt.round.attestation,
        "signed": receipt.signed is not None,
        "reports": receipt.signed and receipt.signed.reports,
        "log_index": proof.index,
    }


def _protections(receipt: receipts.Receipt) -> Iterator[str]:
    if receipt.signed is None:
        yield "The round has local noise, which each device added itself."
        yield "NO ENCLAVE SIGNATURE: that this estimate is the round's is only the server's word."
        return
    if receipt.round.descriptor.aggregators:
        yield "The round has the split seal, which holds if either aggregator is honest."
        yield (
            "Both aggregators in the trust file signed their noised shares. "
            f"Reports: {receipt.signed.reports:,}."
        )
        yield "NOT CHECKED: that reports were within their bound, as no aggregator can see one."
        return
    quorum = receipt.round.descriptor.keepers
    yield (
        f"At least {quorum.threshold} of the trust file's {len(quorum.coordinators)} "
        "coordinators endorsed the round's key."
    )
    yield f"An enclave in the trust file signed the release. Reports: {receipt.signed.reports:,}."
    if receipt.round.attestation == "simulated":
        yield "SIMULATED: this enclave protects nothing from its host."
    if receipt.round.attestation == "snp-test-root":
        yield "TEST ROOT: AMD did not vouch for this enclave, and the root's holder can forge it."
