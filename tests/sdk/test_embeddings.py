import numpy as np
import pytest

from homebody.sdk._embeddings import Embeddings

RANDOM = np.random.default_rng(0)
NAMES = [f"é-{n}" for n in range(3_000)]
VECTORS = RANDOM.normal(size=(3_000, 64)) * 10 ** RANDOM.uniform(-3, 3, (3_000, 1))
DATA = Embeddings.build(NAMES, VECTORS)
SMALL = Embeddings(Embeddings.build(["c", "b", "a", "zero"], [[1, 0], [1, 0], [-1, 0], [0, 0]]))


def test_each_row_comes_back_within_half_a_step_of_its_own_scale():
    opened = Embeddings(DATA)
    error = np.abs([opened[name] for name in NAMES] - VECTORS).max(axis=1)
    assert (error <= np.abs(VECTORS).max(axis=1) / 254 * 1.001).all()
    assert len(opened) == 3_000 and list(opened) == sorted(NAMES)
    assert "é-7" in opened and "é-" not in opened and "ü" not in opened
    with pytest.raises(KeyError):
        opened["absent"]


def test_the_same_rows_in_any_order_build_the_same_bytes():
    assert Embeddings.build(NAMES[::-1], VECTORS[::-1]) == DATA


@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_nearest_agrees_with_a_plain_search(metric):
    opened, query = Embeddings(DATA), VECTORS[5]
    rows = np.array([opened[name] for name in NAMES], float)
    scores = rows @ query
    if metric == "cosine":
        scores /= np.linalg.norm(rows, axis=1) * np.linalg.norm(query)
    first, *rest = np.argsort(-scores)[:11]
    found = opened.nearest(query, 10, [NAMES[first], "absent"], metric)
    assert found == [(NAMES[at], pytest.approx(scores[at], rel=1e-4)) for at in rest]


def test_ties_zero_vectors_and_short_catalogues():
    assert SMALL.nearest([2, 0], 9) == [("b", 1), ("c", 1), ("zero", 0), ("a", -1)]
    assert SMALL.nearest([0, 0], 2, ["a", "a"]) == [("b", 0), ("c", 0)]
    assert SMALL.nearest([1, 0], 0) == SMALL.nearest([1, 0], 3, SMALL) == []
    assert Embeddings(Embeddings.build([], np.empty((0, 2)))).nearest([1, 0], 3) == []


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda: Embeddings.build(["a", "a"], [[1], [2]]), "twice"),
        (lambda: Embeddings.build("ab", [[1], [2]]), "one string"),
        (lambda: Embeddings.build([1], [[1]]), "not int"),
        (lambda: Embeddings.build(["a"], [[1], [2]]), "one row"),
        (lambda: Embeddings.build(["a", "b"], [[1], [2, 3]]), "ragged"),
        (lambda: Embeddings.build(["a"], [[np.nan]]), "NaN"),
        (lambda: Embeddings.build(["a"], [[1e300]]), "beyond"),
        (lambda: SMALL.nearest([1], 1), "Give 2 numbers"),
        (lambda: SMALL.nearest([1, np.inf], 1), "beyond"),
        (lambda: SMALL.nearest([1, 0], -1), "k is"),
        (lambda: SMALL.nearest([1, 0], 1, "a"), "one string"),
        (lambda: SMALL.nearest([1, 0], 1, metric="l2"), "no metric"),
        (lambda: list(Embeddings(DATA[:-1] + b"\xff")), "name is damaged"),
        (lambda: Embeddings(DATA[:16] + b"\xff" * 4 + DATA[20:]), "damaged"),
    ],
)
def test_bad_input_names_its_cause(action, cause):
    with pytest.raises(ValueError, match=cause):
        action()
