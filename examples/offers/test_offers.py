from pathlib import Path

import pytest

from homebody.sdk import Event

HERE = Path(__file__).parent
EXCLUDED = (HERE / "tools" / "excluded.txt").read_text("utf-8").split()


def offers(app, count):
    return [app.request().value.get("offer") for _ in range(count)]


def test_each_offer_stops_at_its_cap_and_returns_a_day_later(app):
    assert offers(app, 4) == ["coffee", "coffee", "shipping", None]
    app.advance(days=1)
    assert offers(app, 1) == ["coffee"]


def test_no_offer_is_shown_if_its_cap_cannot_be_counted(app):
    app.owner.set(consent={"personalize": False})
    assert offers(app, 1) == [None]


def test_only_listed_users_are_excluded_and_the_list_is_not_shipped(app):
    for address in EXCLUDED:
        app.declare({"email": address.upper()})
        assert offers(app, 1) == [None]
        assert address.encode() not in (HERE / "content" / "excluded.filter").read_bytes()
    app.declare({"email": "shopper@example.com"})
    assert 'href="https://shop.example/coffee"' in app.request().html


@pytest.mark.parametrize(("days", "counted", "then"), [(2, 1, "shipping"), (8, 0, "coffee")])
def test_a_purchase_within_a_week_is_joined_to_its_request(app, days, counted, then):
    app.report(Event("coffee", "click", request=app.request().id))
    app.advance(days=days)
    app.report(Event("coffee", "purchase"))
    assert app.contribution("conversions") == pytest.approx([counted, 0], abs=1e-3)
    assert offers(app, 1) == [then]


def test_a_purchase_that_no_offer_led_to_is_not_a_conversion(app):
    app.report(Event("coffee", "purchase"))
    assert not app.contribution("conversions").any()
