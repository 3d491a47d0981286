import pytest

from homebody.sdk import Event


@pytest.fixture
def shopper(app):
    app.record(*(Event("kettle", kind) for kind in ("view", "view", "buy", "return")))
    return app


def test_a_sealed_chain_sends_only_its_end(shopper):
    assert shopper.contribution("sealed", "noised") == pytest.approx([2], abs=0.001)
    assert shopper.contribution("sealed", "noised-2") == pytest.approx([1], abs=0.001)


def test_an_unsealed_chain_sends_each_input(shopper):
    sent = [shopper.contribution("unsealed", f"noised-{kind}") for kind in ("view", "click", "buy")]
    assert sent == [1, 0, 1]
