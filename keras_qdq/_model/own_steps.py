"""Carrying over the methods with which a source model trains, evaluates and predicts.

A quantized model is a flat graph, and no instance of its source's class. So it gets a class of its
own, with copies of those methods and of all that they name. In a copy, `super()` leads to Keras.
"""

import functools
import inspect
import types
from typing import Any, NamedTuple, NoReturn

import keras

from keras_qdq._internals import keras_api, keras_hub_api
from keras_qdq._internals.model_copies import clone_of, names_in
from keras_qdq._model import generating

_STEPS = ("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics")
_THEIR_HELPERS = ("compile", "metrics", "reset_metrics")
_PREPROCESSING = (
    *("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"),
    "preprocess_samples",
)
_REPLACED = ("make_generate_function",)
"""The source's methods that a quantized model has its own form of."""
_CURE = (
    "Quantize the networks inside your model, and build your model anew around the results. Or "
    "take `keras.Model(q.input, q.output)`, which has Keras's own steps."
)


class OwnSteps(NamedTuple):
    class_name: str
    source_class: type | None
    """None if a saved model was loaded without it."""
    methods: tuple[str, ...]
    attributes: dict[str, Any]
    """Copies of the source's attributes that the methods name."""
    lacking: tuple[str, ...]
    """Those that could not be copied, such as the layers that the flat graph has taken apart."""


def find_own_steps(source: keras.Model) -> OwnSteps | None:
    own = {name for cls in _own_classes(type(source)) for name in vars(cls)}
    methods = [name for name in _STEPS if name in own]
    methods += [name for name in _THEIR_HELPERS if name in own and methods and name != "compile"]
    methods += ["compile"] * ("compile" in own and "train_step" in own)
    if getattr(source, "preprocessor", None) is not None and "preprocess_samples" in own:
        methods += [name for name in _PREPROCESSING if name in own]
    attributes, lacking = {}, []
    if is_language_task(type(source)):
        methods.append("generate")
        sampler = getattr(source, "sampler", None)  # The copy draws random numbers of its own.
        attributes["sampler"] = sampler and type(sampler).from_config(sampler.get_config())
    if not methods:
        return None
    for name in _names_behind(type(source), methods):
        if name in vars(source) and name not in vars(keras_api.blank_model()):
            try:
                attributes[name] = _copied(vars(source)[name])
            except _HasWeights:
                lacking.append(name)
    name = keras.saving.get_registered_name(type(source))
    return OwnSteps(name, type(source), tuple(methods), attributes, tuple(lacking))


def is_language_task(cls: type | None) -> bool:
    """Whether the class follows keras-hub's protocol for generating text."""
    return all(hasattr(cls, name) for name in ("generate", "generate_step", *_REPLACED))


def give_own_steps(model: keras.Model, steps: OwnSteps) -> None:
    base: Any = type(model)
    model.__class__ = _class_with(base, steps.class_name, *steps[1:3], steps.lacking)
    for name, value in steps.attributes.items():
        if isinstance(value, keras.Layer):  # It has no weights, and is no part of the graph.
            keras_api.set_untracked(model, **{name: value})
        else:
            with keras_api.adding_state(model):
                setattr(model, name, value)
    keras_api.set_untracked(model, own_steps=steps)
    if "generate" in steps.methods:
        generating.accept_sampler(model)


def steps_to_config(model: keras.Model) -> dict[str, Any]:
    steps = model.own_steps
    steps.attributes.update({name: getattr(model, name) for name in steps.attributes})
    saved, lacking = {}, list(steps.lacking)
    for name, value in steps.attributes.items():
        is_code = any(inspect.isroutine(leaf) for leaf in keras.tree.flatten(value))
        try:
            saved[name] = None if is_code else keras.saving.serialize_keras_object(value)
        except (TypeError, NotImplementedError):
            is_code = True
        if is_code:
            saved.pop(name, None)
            lacking.append(name)
    fields = {"methods": list(steps.methods), "attributes": saved, "lacking": lacking}
    if tokenizer := _tokenizer_in(steps.attributes):  # Its own config may leave these out.
        fields["special_tokens"] = keras_hub_api.special_tokens(tokenizer)
    return {"source": steps.class_name, **fields}


def steps_from_config(config: dict[str, Any], custom_objects: Any) -> OwnSteps:
    cls = keras.saving.get_registered_object(config["source"], custom_objects)
    load = functools.partial(keras.saving.deserialize_keras_object, custom_objects=custom_objects)
    attributes = {name: load(value) for name, value in config["attributes"].items() if cls}
    if "special_tokens" in config and (tokenizer := _tokenizer_in(attributes)):
        keras_hub_api.set_special_tokens(tokenizer, config["special_tokens"])
    methods, lacking = tuple(config["methods"]), tuple(config["lacking"])
    if is_language_task(cls) and "generate" not in methods:  # Format 2 did not list it.
        methods, attributes = (*methods, "generate"), {"sampler": None, **attributes}
    return OwnSteps(config["source"], cls, methods, attributes, lacking)


def _tokenizer_in(attributes: dict[str, Any]) -> Any:
    tokenizers = (getattr(value, "tokenizer", None) for value in attributes.values())
    return next(filter(None, tokenizers), None)


def _own_classes(cls: type) -> list[type]:
    libraries = "keras.", "tensorflow.", "builtins"
    return [own for own in cls.__mro__ if not own.__module__.startswith(libraries)]


def _names_behind(cls: type, methods: Any) -> list[str]:
    """The methods, and the names in their code and in that of the helpers which they call."""
    names = list(methods)
    for name in names:
        for value in (vars(own)[name] for own in _own_classes(cls) if name in vars(own)):
            for code in (function.__code__ for function in _functions_in(value)):
                new = (n for n in names_in(code) if not hasattr(keras_api.Functional, n))
                names += [n for n in dict.fromkeys(new) if n not in (*names, *_REPLACED)]
    return names


def _functions_in(value: Any) -> list[types.FunctionType]:
    parts = [value.fget, value.fset] if isinstance(value, property) else [value]
    unwrapped = [inspect.unwrap(part) for part in parts if callable(part)]
    return list(filter(inspect.isfunction, unwrapped))


class _HasWeights(Exception):
    pass


def _copied(value: Any) -> Any:
    def copy(leaf: Any) -> Any:
        if isinstance(leaf, keras.Variable) or (isinstance(leaf, keras.Layer) and leaf.weights):
            raise _HasWeights
        if isinstance(leaf, keras.Metric | keras.Optimizer):
            return type(leaf).from_config(leaf.get_config())
        if isinstance(leaf, keras.random.SeedGenerator):
            return keras.random.SeedGenerator.from_config(leaf.get_config())
        return clone_of(leaf) if isinstance(leaf, keras.Layer) and leaf.variables else leaf

    return keras.tree.map_structure(copy, value)


@functools.cache
def _class_with(
    base: type, name: str, source: type | None, methods: tuple[str, ...], lacking: tuple[str, ...]
) -> type:
    parent: type = keras_api.Functional
    names = _names_behind(source, methods) if source else []
    for own in reversed(_own_classes(source) if source else []):
        parent = type(own.__name__, (parent,), {})
        for key in names & vars(own).keys():
            setattr(parent, key, _rebound(vars(own)[key], own, parent))
    blocked: dict[str, Any] = {
        key: property(_refusal(f"A step of {name!r} needs its attribute {key!r}. {_CURE}"))
        for key in lacking
    }
    for key in () if source else set(methods) - set(_THEIR_HELPERS):
        blocked[key] = _refusal(
            f"This model has the `{key}` of the class {name!r}. Load it with "
            f"`custom_objects={{{name!r}: ...}}`, or import or register that class first. Or take "
            "`keras.Model(q.input, q.output)`, which has Keras's own steps."
        )
    parent = type(name, (parent,), blocked)
    cls = type(base.__name__, (base, parent), {"__module__": base.__module__})
    keras_api.save_as(cls, base)
    return cls


def _refusal(message: str) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(message)

    return refuse


def _rebound(value: Any, old: type, new: type) -> Any:
    """A method in which both `super()` and `super(Old, self)` start from the class `new`."""
    if isinstance(value, property):
        return property(*(_rebound(part, old, new) for part in (value.fget, value.fset)))
    if hasattr(value, "python_function"):  # Keras traces each step anyway.
        value = value.python_function
    if not inspect.isfunction(value):
        return value

    def cell_for(cell: types.CellType) -> types.CellType:
        content = None if cell == types.CellType() else cell.cell_contents
        if content is getattr(value, "__wrapped__", old) and content is not old:
            return types.CellType(_rebound(content, old, new))
        return types.CellType(new) if content is old else cell

    names_itself = {"super", old.__name__} <= set(value.__code__.co_names)
    scope = value.__globals__ | {old.__name__: new} if names_itself else value.__globals__
    closure = tuple(map(cell_for, value.__closure__ or ()))
    function = types.FunctionType(value.__code__, scope, None, value.__defaults__, closure)
    function.__kwdefaults__ = value.__kwdefaults__
    return function
