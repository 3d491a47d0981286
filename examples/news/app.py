"""A news feed. Interests that the user declares outrank those inferred from their clicks."""

import json
from collections import Counter
from typing import Any

from homebody.sdk import Context, Event, Request, Sparse, Template, content

DAY = 86_400
HALF_LIFE = 7 * DAY
SECTIONS = {
    name.removesuffix(".json"): json.loads(bytes(data))
    for name, data in sorted(content.items())
    if name.endswith(".json")
}
TOPICS = list(SECTIONS)
ARTICLES = {
    article["id"]: {**article, "topic": topic}
    for topic, articles in SECTIONS.items()
    for article in articles
}
FEED = Template("feed.html")


def on_download(ctx: Context, names: list[str]) -> list[str]:
    """Every device downloads every section, so the business can't tell which were muted."""
    muted = _topics(ctx, "muted")
    return [name for name in names if name.removesuffix(".json") not in muted]


def on_request(ctx: Context, params: dict[str, Any]) -> list[str]:
    interests, muted = _topics(ctx, "interests"), _topics(ctx, "muted")
    read = {event.item for event in _clicks(ctx)}
    # Muting holds at once. A section that was dropped returns with the next edition.
    topics = [topic for topic in TOPICS if f"{topic}.json" in ctx.content and topic not in muted]
    unread = [a for a in ARTICLES.values() if a["topic"] in topics and a["id"] not in read]
    rank = {topic: place for place, topic in enumerate(interests)}
    unread.sort(key=lambda article: (rank.get(article["topic"], len(rank)), article["priority"]))
    return [article["id"] for article in unread[: params.get("k", 4)]]


def on_render(ctx: Context, result: list[str]) -> str:
    return FEED.render(articles=[ARTICLES[name] for name in result])


def on_event(ctx: Context, event: Event, request: Request | None) -> None:
    if event.kind != "click":
        return
    weights: dict[str, float] = {}
    for click in _clicks(ctx):
        topic, age = ARTICLES[click.item]["topic"], max(0, ctx.now - (click.time or ctx.now))
        weights[topic] = weights.get(topic, 0) + 0.5 ** (age / HALF_LIFE)
    # The device ignores this if the user has declared their interests.
    ctx.infer({"interests": sorted(weights, key=lambda t: -weights[t])[:2]}, ttl=14 * DAY)


def readers(ctx: Context) -> Sparse:
    """One vote, for the topic that this user clicks most."""
    counts = Counter(TOPICS.index(ARTICLES[click.item]["topic"]) for click in _clicks(ctx))
    top = [cell for cell, _ in counts.most_common(1)]
    return Sparse(top, [1] * len(top))


def _clicks(ctx: Context) -> list[Event]:
    return [e for e in ctx.events(1000) if e.kind == "click" and e.item in ARTICLES]


def _topics(ctx: Context, name: str) -> list[str]:
    """An owner may declare one topic or a list, or anything else."""
    fact = ctx.facts().get(name)
    values = [] if fact is None else fact.value if isinstance(fact.value, list) else [fact.value]
    return [value for value in values if value in TOPICS]
