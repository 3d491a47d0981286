from homebody.sdk import Event

FRONT_PAGE = ["comet", "final", "sleeper", "fusion"]


def test_a_new_reader_gets_the_front_page(app):
    result = app.request()
    assert result.value == FRONT_PAGE
    assert 'href="https://news.example/science"' in result.html
    assert "&lt; 1 hour" in result.html


def test_clicks_raise_a_topic_until_the_inference_expires(app):
    app.report(Event("passes", "click", request=app.request().id))
    assert app.request({"k": 2}).value == ["sleeper", "islands"]
    app.advance(days=15)
    assert app.request().value == FRONT_PAGE


def test_a_declared_interest_outranks_any_number_of_clicks(app):
    app.declare({"interests": ["sport"]})
    app.report(*[Event("passes", "click")] * 3)
    assert app.request({"k": 3}).value == ["final", "marathon", "rowing"]


def test_a_muted_section_is_dropped_until_the_next_download(app):
    app.declare({"muted": "science"})
    app.download()
    app.declare({"muted": None})
    assert "comet" not in app.request().value
    app.download()
    assert app.request().value == FRONT_PAGE


def test_without_consent_everyone_gets_the_front_page(app):
    app.declare({"interests": ["sport"]})
    app.owner.set(consent={"personalize": False})
    assert app.request().value == FRONT_PAGE


def test_a_reader_gives_one_vote(app):
    assert app.contribution("readers").tolist() == [0, 0, 0]
    app.record(*(Event(item, "click") for item in ("final", "rowing", "comet")))
    assert app.contribution("readers").tolist() == [0, 1, 0]
