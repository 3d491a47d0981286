from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(not find_spec("onnxruntime"), reason="needs the onnx extra")


def test_a_new_user_gets_the_most_popular_items(app):
    assert app.request({"k": 3}).value == ["tent", "boots", "stove"]


def test_the_model_ranks_by_what_the_user_viewed(app):
    app.record("kayak")
    assert app.request().value == ["paddle", "tent"]
    app.record("boots")
    assert app.request().value == ["poles", "paddle"]
