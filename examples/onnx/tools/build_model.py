"""Writes content/model.onnx, a two-layer network whose weights are set by hand. Needs `onnx`."""

import json
from pathlib import Path

import numpy as np
from onnx import checker, numpy_helper, parser

CONTENT = Path(__file__).parents[1] / "content"
PASTIMES = [{"tent", "stove"}, {"boots", "poles"}, {"kayak", "paddle"}]

items = json.loads((CONTENT / "items.json").read_bytes())
member = np.array([[item in pastime for pastime in PASTIMES] for item in items], np.float32)
popularity = np.linspace(0.1, 0, len(items), dtype=np.float32)

model = parser.parse_model(f"""
    <ir_version: 8, opset_import: ["" : 17]>
    gear (float[{len(items)}] viewed) => (float[{len(items)}] scores) {{
        counts = MatMul(viewed, to_pastimes)
        interest = Tanh(counts)
        affinity = MatMul(interest, to_items)
        scores = Add(affinity, popularity)
    }}
""")
for name, array in {"to_pastimes": member, "to_items": member.T, "popularity": popularity}.items():
    model.graph.initializer.append(numpy_helper.from_array(array, name))
checker.check_model(model, full_check=True)
(CONTENT / "model.onnx").write_bytes(model.SerializeToString())
