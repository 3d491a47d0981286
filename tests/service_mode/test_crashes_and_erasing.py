"""What the service holds between a host's call and its work, across a crash or an erase."""

import os
import threading
from contextlib import closing, suppress
from pathlib import Path

import pytest
from harness import APP, stranger

from homebody import MachineError
from homebody.device import serving
from homebody.device.database import Database
from homebody.device.owner import Owner
from homebody.device.service import desk
from homebody.device.service.inbox import Inbox

COUNTING = "def on_event(ctx, event, request): ctx.store.put('told', ctx.store.get('told', 0) + 1)"


def inbox_of(served):
    key = served.device._home.secret("inbox")
    return closing(Database(served.folder / "inbox.db", key, (), durable=True))


def failing_at(monkeypatch, start):
    run = Database.run

    def fails(db, sql, *parameters):
        if sql.startswith(start):
            raise MachineError("The power went.")
        return run(db, sql, *parameters)

    monkeypatch.setattr(Database, "run", fails)


@pytest.mark.parametrize("step", ["select max(seq) from log", "delete from inbox"])
def test_a_failure_while_delivering_neither_repeats_nor_reorders_events(serve, monkeypatch, step):
    served = serve()
    with monkeypatch.context() as patch:
        failing_at(patch, step)
        served.record("a", "b")
        served.host.post(f"/{APP}/reports", json={"item": "c"})
        served.running.close()
    served.start().record("d")
    assert [item for item, *_ in served.events()] == ["a", "b", "c", "d"]


def test_a_failure_while_telling_the_app_does_not_repeat_the_event(serve, monkeypatch):
    served = serve(COUNTING)
    with monkeypatch.context() as patch:
        failing_at(patch, "select item, kind, time, data, request from log indexed")
        served.host.post(f"/{APP}/reports", json={"item": "a", "request": "earlier"})
        served.running.close()
    served.start().host.post(f"/{APP}/reports", json={"item": "b"})
    assert [item for item, *_ in served.events()] == ["a", "b"]
    (business,) = served.device.owner.export()["businesses"]
    assert business["apps"][0]["store"]["told"]["value"] == 1


def test_erasing_destroys_the_events_that_a_crash_left_waiting(serve, world, monkeypatch):
    served = serve()
    served.device.install(world.app(name="news", signer=stranger()))
    served.start({os.getuid(): {APP, "news"}})
    monkeypatch.setattr(Inbox, "deliver", lambda *_: None)
    served.record("gout")
    served.host.post("/news/events", json={"events": [{"item": "sport"}]})
    served.running.close()
    for business, left in (APP, [("news",)]), (None, []):
        served.device.owner.erase(business)
        with inbox_of(served) as inbox:
            assert inbox.run("select app from inbox") == left


def test_an_erase_during_a_delivery_takes_its_events_too(serve, monkeypatch):
    served, check = serve(), serving.check_events

    def erase_when_delivering(home, *rest):
        if home is served.device._home:
            served.device.owner.erase()
        return check(home, *rest)

    monkeypatch.setattr(serving, "check_events", erase_when_delivering)
    served.record("gout")
    assert served.events() == []


def test_a_request_that_waited_through_an_erase_leaves_no_record(serve, monkeypatch):
    served, erased = serve(), threading.Event()
    monkeypatch.setattr(Inbox, "deliver", lambda *_: erased.wait())
    served.record("holds up the queue")
    served.request(params={"search": "gout"})
    served.device.owner.erase()
    erased.set()
    served.running.close()
    assert served.device.owner.export()["businesses"][0]["apps"][0]["requests"] == []


def open_stores(folder):
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            found.append(link.readlink())
    return [each for each in found if each.parent == folder and ".store" in each.name]


def test_an_erase_in_another_process_clears_held_results_and_keys(serve, monkeypatch):
    swept, tickets, make = threading.Semaphore(0), [], desk.Ticket
    sweep = desk.Desk._sweep
    monkeypatch.setattr(desk, "SWEEP", 0.01)
    monkeypatch.setattr(desk.Desk, "_sweep", lambda it: (sweep(it), swept.release()))
    monkeypatch.setattr(desk, "Ticket", lambda *it: tickets.append(make(*it)) or tickets[-1])
    served = serve()
    served.record("gout")
    served.web.get(served.request()["url"])  # the result is made by now
    assert "gout" in tickets[0].html and open_stores(served.folder)
    assert "gout" not in repr(tickets[0])
    with closing(served.open_home()) as home:
        Owner(home).erase()
    while swept.acquire(blocking=False):
        pass
    assert swept.acquire(timeout=30) and swept.acquire(timeout=30)  # one began after the erase
    assert (tickets[0].html, tickets[0].unused, open_stores(served.folder)) == ("", {}, [])


def test_a_newer_inbox_is_refused_untouched_and_stops_no_erase(serve):
    served = serve()
    served.record("gout")
    served.running.close()
    with inbox_of(served) as inbox:
        inbox.run("pragma user_version = 2")
    before = (served.folder / "inbox.db").read_bytes()
    with pytest.raises(MachineError, match="newer Homebody"):
        served.start()
    with pytest.raises(MachineError, match="stores are erased"):
        served.device.owner.erase()
    assert (served.events(), (served.folder / "inbox.db").read_bytes()) == ([], before)
