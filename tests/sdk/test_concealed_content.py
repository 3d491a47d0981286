import hashlib

import pytest

from homebody.sdk._filter import Filter
from homebody.sdk._table import LockedTable

MEMBERS = [f"member-{n}@example.com" for n in range(2_000)]
TABLE_HEADER = 38


def test_a_filter_finds_every_member_in_under_four_bytes_each():
    members = [*MEMBERS, "", "Zoë", "a\0b"]
    data = Filter.build(iter(members))
    opened = Filter(data)
    assert all(member in opened for member in members)
    assert len(data) < 3.7 * len(members)


@pytest.mark.parametrize(("members", "builds"), [(2_000, 4), (3, 400)])
def test_false_positives_stay_at_the_stated_rate(members, builds):
    filters = [Filter(Filter.build(MEMBERS[:members], 0.01)) for _ in range(builds)]
    hits = sum(f"other-{n}" in each for each in filters for n in range(40_000 // builds))
    assert 50 < hits < 560  # at most 400 are expected


def test_empty_content_matches_nothing():
    assert "" not in Filter(Filter.build([]))
    assert LockedTable(LockedTable.build({})).get("", 7) == 7


def test_a_table_gives_back_each_json_value_to_its_key_alone():
    entries = {"a": None, "": "x  ", "Zoë": {"é": [1, 2.5, True]}, "big": 2**70}
    entries |= {member: n for n, member in enumerate(MEMBERS)}
    table = LockedTable(LockedTable.build(entries))
    assert {key: table.get(key, "absent") for key in entries} == entries
    assert {table.get(key + "x") for key in entries} == {None}


def test_builds_show_no_key_or_value_and_share_no_bytes():
    for build in Filter.build, LockedTable.build:
        first, second = (build(dict.fromkeys(MEMBERS[:50], "secret-value")) for _ in range(2))
        assert b"member" not in first and b"secret" not in first
        assert not any(first[at : at + 8] in second for at in range(40, len(first) - 8))


def test_size_and_place_say_nothing_about_an_entry():
    data = LockedTable.build({key: "x" * n for n, key in enumerate(MEMBERS[:50])})
    assert len(data) == len(LockedTable.build(dict.fromkeys(MEMBERS[:50], "x" * 49)))
    stride = 16 + 51 + 16
    rows = [data[at : at + stride] for at in range(TABLE_HEADER, len(data), stride)]
    assert len(rows) == 50 and rows == sorted(rows)


def test_an_altered_entry_is_an_error_and_not_a_wrong_value():
    data = LockedTable.build({"key": "value"})
    for at in range(TABLE_HEADER + 16, len(data)):
        with pytest.raises(ValueError, match="entry is damaged"):
            LockedTable(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]).get("key")


def test_the_work_factor_is_paid_for_each_guess_and_cannot_be_edited_out(monkeypatch):
    listed, locked = Filter.build(["key"], 1e-12, work=5), LockedTable.build({"key": 1}, work=5)
    costs, scrypt = [], hashlib.scrypt
    monkeypatch.setattr(hashlib, "scrypt", lambda k, **o: costs.append(o["n"]) or scrypt(k, **o))
    assert "key" in Filter(listed) and "key\0" not in Filter(listed)
    assert [LockedTable(locked).get(key) for key in ("key", "key\0")] == [1, None]
    assert costs == [32] * 4
    assert "key" not in Filter(listed[:5] + b"\0" + listed[6:])
    assert LockedTable(locked[:5] + b"\0" + locked[6:]).get("key") is None


@pytest.mark.parametrize("kind", [Filter, LockedTable])
def test_a_bad_work_factor_is_refused(kind):
    for work in -1, 21, 1.5:
        with pytest.raises(ValueError, match="work is"):
            kind.build({"a": 1}, work=work)
    data = kind.build({"a": 1})
    with pytest.raises(ValueError, match="damaged"):
        kind(data[:5] + b"\x15" + data[6:])


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda: Filter.build("abc"), "one string"),
        (lambda: Filter.build([7]), "not int"),
        (lambda: Filter.build([], 0), "false_positives"),
        (lambda: Filter.build([], float("nan")), "false_positives"),
        (lambda: 7 in Filter(Filter.build(["7"])), "not int"),
        (lambda: LockedTable.build(["a"]), "Give a dict"),
        (lambda: LockedTable.build({7: 1}), "not int"),
        (lambda: LockedTable.build({"a": float("nan")}), "not JSON"),
        (lambda: LockedTable.build({"a": {1}}), "not JSON"),
    ],
)
def test_bad_input_names_its_cause(action, cause):
    with pytest.raises(ValueError, match=cause):
        action()
