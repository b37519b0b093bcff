import collections
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_qdq._data import count_batches, first_samples, input_batches

RNG = np.random.default_rng(0)
X = RNG.integers(0, 256, (70, 4, 4, 1)).astype("float32")
Y = RNG.integers(0, 10, 70)
A, B = RNG.normal(size=(70, 3)), RNG.integers(0, 9, (70, 2))
STARTS = range(0, 70, 16)


def image_model(**kwargs):
    return keras.Sequential([keras.Input((4, 4, 1), name="image", **kwargs), keras.layers.ReLU()])


def pair_model(pack=list):
    a, b = keras.Input((3,), name="a"), keras.Input((2,), dtype="int32", name="b")
    inputs = {"a": a, "b": b} if pack is dict else pack([a, b])
    return keras.Model(inputs, [a + 1, b + 1])


def joined(model, data, **kwargs):
    batches = list(input_batches(model, data, **kwargs))
    return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *batches)


def slices(data):
    return tf.data.Dataset.from_tensor_slices(data)


class Images(keras.utils.PyDataset):
    def __init__(self, num_batches=5):
        super().__init__()
        self.count = num_batches

    @property
    def num_batches(self):
        return self.count

    def __getitem__(self, index):
        start = index % 5 * 16
        return X[start : start + 16], Y[start : start + 16]


IMAGE_FORMS = {
    "float64": lambda: X.astype("float64"),
    "uint8": lambda: X.astype("uint8"),
    "tensor": lambda: tf.constant(X),
    "no channel axis": lambda: X[..., 0],
    "extra axis": lambda: X[..., None],
    "nested lists": lambda: X.tolist(),
    "nested lists with labels": lambda: (X.tolist(), Y.tolist()),
    "labels": lambda: (X, Y),
    "labels and weights": lambda: (X, Y, Y),
    "one-tuple": lambda: (X,),
    "list of inputs": lambda: [X],
    "dict": lambda: {"image": X},
    "dict with labels": lambda: ({"image": X}, Y),
    "dict with extra keys": lambda: {"label": Y, "image": X},
    "list of samples": lambda: list(X),
    "list of samples with no channel axis": lambda: list(X[..., 0]),
    "list of labelled samples": lambda: list(zip(X, Y, strict=True)),
    "list of batches": lambda: [X[i : i + 16] for i in STARTS],
    "list of labelled batches": lambda: [(X[i : i + 16], Y[i : i + 16]) for i in STARTS],
    "dataset": lambda: slices(X).batch(16),
    "labelled dataset": lambda: slices((X, Y)).batch(16),
    "dataset of unknown length": lambda: slices(X).filter(lambda _: True).batch(16),
    "py dataset": Images,
    "generator": lambda: (X[i : i + 16] for i in STARTS),
    "generator with an empty batch": lambda: (X[i : i + 16] for i in [80, *STARTS]),
    "generator of lists": lambda: ([X[i : i + 16], Y[i : i + 16]] for i in STARTS),
    "representative dataset": lambda: ([X[i : i + 1]] for i in range(70)),
}

PAIR_FORMS = {
    "list": lambda: [A, B],
    "tuple": lambda: (A, B),
    "nested lists": lambda: [A.tolist(), B.tolist()],
    "dict": lambda: {"b": B, "a": A},
    "list with labels": lambda: ([A, B], Y),
    "dict with labels": lambda: ({"a": A, "b": B}, Y),
    "two batches": lambda: [[A[:40], B[:40]], [A[40:], B[40:]]],
    "list of samples": lambda: [{"a": a, "b": b} for a, b in zip(A, B, strict=True)],
    "dataset": lambda: slices((A, B)).batch(16),
    "labelled dataset": lambda: slices(((A, B), Y)).batch(16),
}


@pytest.mark.parametrize("form", IMAGE_FORMS)
def test_every_form_gives_the_same_images(form):
    np.testing.assert_array_equal(joined(image_model(), IMAGE_FORMS[form]()), X, strict=True)


@pytest.mark.parametrize("pack", [list, tuple, dict])
@pytest.mark.parametrize("form", PAIR_FORMS)
def test_two_inputs_come_in_the_structure_and_types_of_the_model(form, pack):
    model = pair_model(pack)
    result = joined(model, PAIR_FORMS[form]())
    keras.tree.assert_same_structure(result, model.input)
    a, b = keras.tree.flatten(result)
    np.testing.assert_array_equal(a, A.astype("float32"), strict=True)
    np.testing.assert_array_equal(b, B.astype("int32"), strict=True)


def test_a_subclassed_model_gets_its_inputs_as_given():
    class Subclassed(keras.Model):
        pass

    result = joined(Subclassed(), (collections.OrderedDict(a=A, more=[B, X]), Y))
    np.testing.assert_array_equal(result["a"], A, strict=True)
    np.testing.assert_array_equal(result["more"][0], B, strict=True)


def test_samples_of_different_lengths_get_batches_of_their_own():
    model = keras.Sequential([keras.Input((None,)), keras.layers.ReLU()])
    batches = input_batches(model, [[1, 2], [3, 4], [5, 6, 7]])
    assert [batch.tolist() for batch in batches] == [[[1, 2], [3, 4]], [[5, 6, 7]]]


def test_a_fixed_batch_size_is_kept():
    assert {len(batch) for batch in input_batches(image_model(batch_size=7), X)} == {7}


def test_reading_is_lazy_and_stops_at_steps():
    numbers = itertools.count()
    batches = input_batches(image_model(), (X[:2] for _ in numbers), steps=3)
    assert next(numbers) == 0
    assert len(list(batches)) == 3
    assert next(numbers) == 4


def test_counting_batches():
    model = image_model()
    assert count_batches(model, (X, Y)) == 3
    assert count_batches(model, Images(), steps=9) == 5
    assert count_batches(model, slices(X).batch(8).repeat(), steps=4) == 4
    assert count_batches(model, iter([X])) is None


def test_first_samples_of_endless_data():
    assert [len(x) for x in first_samples(image_model(), Images(None), 40)] == [16, 16, 8]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [], "is empty"),
        (lambda: X[:0], "is empty"),
        (lambda: (X[:0], Y[:0]), "is empty"),
        (lambda: iter([]), "is empty.*used it up"),
        (lambda: slices(X).batch(8).take(0), "is empty"),
        (lambda: slices(X).batch(8).repeat(), "endless.*`steps`"),
        (lambda: Images(None), "endless.*`steps`"),
        (lambda: itertools.cycle([X]), "endless.*`steps`"),
        (lambda: (X for _ in itertools.count()), "endless.*`steps`"),
        (lambda: X[0], r"not batched.*\(4, 4, 1\)"),
        (lambda: slices((X, Y)), r"not batched.*dataset\.batch"),
        (lambda: iter(X), "not batched"),
        (lambda: X[:, :3], r"wrong shape.*'image'.*\(None, 4, 4, 1\).*\(70, 3, 4, 1\)"),
        (lambda: iter([X, X[:, :3]]), "wrong shape"),
        (lambda: {"picture": X}, r"'image'.*keys \['picture'\]"),
    ],
)
def test_bad_data_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        collections.deque(input_batches(image_model(), make()), maxlen=0)


@pytest.mark.parametrize(
    ("data", "message"),
    [(A, r"\['a', 'b'\]"), ([A, B[:5]], r"same number of samples.*\[70, 5\]"), ((A, Y), "shape")],
)
def test_bad_data_for_two_inputs_is_named(data, message):
    with pytest.raises(ValueError, match=message):
        joined(pair_model(), data)


def test_bad_arguments():
    with pytest.raises(TypeError, match="Call a generator function"):
        joined(image_model(), lambda: iter([X]))
    with pytest.raises(ValueError, match="`steps` must be"):
        input_batches(image_model(), X, steps=0)
