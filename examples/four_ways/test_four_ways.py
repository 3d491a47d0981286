import pytest

from homebody.sdk import Event


@pytest.fixture
def shopper(app):
    app.record(Event("points", "take", data={"aisle": "garden"}), Event("toys", "browse"))
    return app


def test_local_training_sends_the_example_as_one_value(shopper):
    assert shopper.contribution("all-local", "counts") == 5


def test_sealed_training_sends_the_same_example_as_a_vector(shopper):
    vector = shopper.contribution("on-device", "counts")
    assert list(vector) == pytest.approx([0] * 5 + [1] + [0] * 6, abs=0.001)


def test_inference_at_the_server_needs_the_aisle(shopper):
    assert shopper.contribution("noised-input", "aisles") == 3
