"""Ranks items with an ONNX model from the app's content. tools/build_model.py makes the model."""

import json
from typing import Any

from homebody.sdk import Context, OnnxModel, content

ITEMS = json.loads(bytes(content["items.json"]))
MODEL = OnnxModel(content["model.onnx"])


def on_request(ctx: Context, params: dict[str, Any]) -> list[str]:
    seen = ctx.seen(ITEMS)
    scores = MODEL.run(viewed=[item in seen for item in ITEMS])["scores"]
    ranked = [ITEMS[place] for place in (-scores).argsort(kind="stable")]
    return [item for item in ranked if item not in seen][: params.get("k", 2)]
