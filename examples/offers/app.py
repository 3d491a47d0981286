"""Picks one offer, within frequency caps, unless the user is on a concealed exclusion list."""

import json
from typing import Any

from homebody.sdk import Context, Event, Filter, Request, Template, content

DAY = 86_400
WINDOW = 7 * DAY  # a later purchase is not the offer's doing
OFFERS = {offer["id"]: offer for offer in json.loads(bytes(content["offers.json"]))}  # best first
EXCLUDED = Filter(content["excluded.filter"])
CARD = Template("card.html")


def on_request(ctx: Context, params: dict[str, Any]) -> dict[str, str]:
    email = ctx.facts().get("email")
    if email and str(email.value).strip().lower() in EXCLUDED:
        return {}
    for name, offer in OFFERS.items():
        shown = [time for time in ctx.store.get(f"shown/{name}", []) if time > ctx.now - DAY]
        if len(shown) < offer["daily_cap"] and not ctx.store.get(f"taken/{name}"):
            ctx.store.put(f"shown/{name}", [*shown, ctx.now], ttl=DAY)
            # Without consent the store keeps nothing, and a cap that can't be counted can't hold.
            return {"offer": name} if ctx.store.get(f"shown/{name}") else {}
    return {}


def on_render(ctx: Context, result: dict[str, str]) -> str:
    return CARD.render(offer=OFFERS[result["offer"]]) if result else ""


def on_event(ctx: Context, event: Event, request: Request | None) -> None:
    """The device has joined a purchase to the request whose offer was seen or clicked."""
    if event.kind != "purchase" or request is None or request.result != {"offer": event.item}:
        return
    if (event.time or ctx.now) - request.time <= WINDOW:
        ctx.store.put(f"taken/{event.item}", True, ttl=90 * DAY)


def conversions(ctx: Context) -> list[bool]:
    return [ctx.store.get(f"taken/{name}", False) for name in OFFERS]
