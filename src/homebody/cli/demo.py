from homebody.cli._options import Json


def demo(json: Json = False) -> None:
    """Train a private recommender on a generated population."""
    from homebody.cli import _output, _screen
    from homebody.simulate import recommender

    with _output.progress() as progress:
        result = recommender.demo(progress)
    _screen.show(result, json)
