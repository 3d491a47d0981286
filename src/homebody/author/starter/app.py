"""Suggests unseen items from the topics that this user likes. It runs on the user's device."""

import json
from collections import Counter

from homebody.sdk import Context, Template, content

TOPIC_OF: dict[str, str] = json.loads(bytes(content["items.json"]))
TOPICS = sorted(set(TOPIC_OF.values()))
PAGE = Template("page.html")


def liked(ctx: Context) -> Counter[str]:
    return Counter(TOPIC_OF[event.item] for event in ctx.events(1000) if event.item in TOPIC_OF)


def on_request(ctx: Context, params: dict[str, int]) -> list[str]:
    likes, seen = liked(ctx), ctx.seen(list(TOPIC_OF))
    unseen = [item for item in TOPIC_OF if item not in seen]
    return sorted(unseen, key=lambda item: -likes[TOPIC_OF[item]])[: params.get("k", 3)]


def on_render(ctx: Context, result: list[str]) -> str:
    return PAGE.render(items=result)


def topic_counts(ctx: Context) -> list[int]:
    """The business learns only a noisy sum of this over many users."""
    likes = liked(ctx)
    return [likes[topic] for topic in TOPICS]
