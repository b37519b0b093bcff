"""Everything that keras_qdq needs from TensorFlow and that TensorFlow does not make public."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf
from tensorflow.python.checkpoint.checkpoint import object_metadata
from tensorflow.python.framework import op_callbacks, op_def_registry
from tensorflow.python.saved_model import save_context

MARKER_OP, MARKER_ATTRIBUTE = "DebugIdentityV2", "output_slot"
# They depend on their graph: for its inputs, its functions, or a custom gradient.
_UNMOVABLE = ("Placeholder", "StatelessIf", "StatelessWhile", "PartitionedCall", "IdentityN")

_Function = TypeVar("_Function", bound=Callable[..., object])


def in_xla() -> bool:
    """Whether XLA will compile the graph that is being built."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def in_export() -> bool:
    """Whether the graph that is being built is bound for a file."""
    if save_context.in_save_context():
        return True
    # Keras traces its endpoints before TensorFlow's save context opens, and sets no flag.
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("keras.src.export"):
            return True
        frame = frame.f_back
    return False


def needs_gradient(op: tf.Operation, *inputs: int) -> bool:
    """Inside a gradient function: whether anyone asked for the gradient of one of these inputs."""
    unwanted = getattr(op, "skip_input_indices", None) or ()
    return any(index not in unwanted for index in inputs)


def scratch_graph() -> contextlib.AbstractContextManager[tf.Graph]:
    """A graph to trace into and throw away. It can read eager variables."""
    return tf.__internal__.FuncGraph("scratch").as_default()


@contextlib.contextmanager
def noting_stateful_ops() -> Iterator[list[str]]:
    """Yields a list of the ops that this thread runs eagerly, and that draw or read state."""
    noted: list[str] = []

    def note(op_type: str | bytes, *_: Any, graph: tf.Graph | None = None, **__: Any) -> None:
        name = tf.compat.as_str(op_type)
        is_eager = graph is None and tf.executing_eagerly()
        if is_eager and getattr(op_def_registry.get(name), "is_stateful", False):
            noted.append(name)

    op_callbacks.add_op_callback(note)
    try:
        yield noted
    finally:
        op_callbacks.remove_op_callback(note)


@contextlib.contextmanager
def hoisting(outer: tf.Graph) -> Iterator[None]:
    """While a loop's body is traced, puts the ops that are the same in every pass into `outer`.

    TensorFlow has no such optimization. Ops on constants alone stay, so that shapes remain static.
    """
    if tf.executing_eagerly():
        yield
        return
    body = tf.compat.v1.get_default_graph()
    create, constants = body._create_op_internal, set[tf.Operation]()

    @functools.cache
    def outside(op: tf.Operation) -> tf.Operation:
        types, attrs = [y.dtype for y in op.outputs], op.node_def.attr
        return outer._create_op_internal(op.type, list(map(lifted, op.inputs)), types, attrs=attrs)

    def lifted(x: tf.Tensor) -> tf.Tensor:
        return outside(x.op).outputs[x.value_index] if x.graph is body else x

    def create_op(kind: str, inputs: list[tf.Tensor], *args: Any, **kwargs: Any) -> tf.Operation:
        is_fixed = all(
            tf.is_symbolic_tensor(x) and (x.graph is not body or x.op in constants) for x in inputs
        )
        if not is_fixed or kind in _UNMOVABLE or op_def_registry.get(kind).is_stateful:
            return create(kind, inputs, *args, **kwargs)
        if any(x.graph is not body for x in inputs):
            lifts = list(map(lifted, inputs))
            return outer._create_op_internal(kind, lifts, *args, **kwargs | {"name": None})
        constants.add(op := create(kind, inputs, *args, **kwargs))
        return op

    body._create_op_internal = create_op
    try:
        yield
    finally:
        del body._create_op_internal


def given_at_each_call(read: Callable[[], Any], like: Any) -> Any:
    """Hidden arguments of the function being traced. Each call takes them from `read()`."""
    specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, like)
    return tf.compat.v1.get_default_graph().capture_call_time_value(read, specs)


def without_autograph(function: _Function) -> _Function:
    """Spares `function` and its callees AutoGraph's rewriting, which is slow to trace.

    Unlike `tf.autograph.experimental.do_not_convert`, this adds nothing to an eager call.
    """
    function.__dict__["autograph_info__"] = None
    return function


def mark(x: tf.Tensor, number: int) -> tf.Tensor:
    """`x`, through a stock op that no converter knows, and so none moves or fuses across."""
    return tf.raw_ops.DebugIdentityV2(input=x, output_slot=number)


class GrowsOnRestore:
    """For a layer with a variable that a checkpoint may or may not have."""

    grow: Callable[..., None]
    release: Callable[..., None]

    def _checkpoint_adapter(self, path: str) -> None:
        self.release()

    def _lookup_dependency(self, name: str, children: Any = None) -> Any:
        if children is not None:  # Only a restore passes them.
            self.grow(name)
        return super()._lookup_dependency(name)  # type: ignore[misc]


class SavedObject(NamedTuple):
    key: str
    variable_names: list[str]


class RestoresByName:
    """Lets a Functional model choose the layers that a checkpoint's operations are restored to."""

    def match_operations(self, graphs: list[list[SavedObject]]) -> dict[str, Any] | None:
        """The layer for each key of this model's graph among `graphs`; None to go by position."""
        raise NotImplementedError

    def _checkpoint_adapter(self, path: str) -> None:
        """TensorFlow calls this just before it looks up the children that the checkpoint has."""
        nodes = object_metadata(path).nodes
        lists = [c.node_id for n in nodes for c in n.children if c.local_name == "_operations"]
        graphs = [_saved_children(nodes, number) for number in lists]
        vars(self)["_operations_to_restore"] = self.match_operations(graphs)

    def _lookup_dependency(self, name: str, *args: Any) -> Any:
        if name == "_operations" and (layers := vars(self).pop("_operations_to_restore", None)):
            return tf.train.Checkpoint(**layers)
        return super()._lookup_dependency(name, *args)  # type: ignore[misc]


def _saved_children(nodes: Any, parent: int) -> list[SavedObject]:
    def names(number: int, seen: set[int]) -> Iterator[str]:
        seen.add(number)
        yield from (attribute.full_name for attribute in nodes[number].attributes)
        for child in nodes[number].children:
            if child.node_id not in seen:
                yield from names(child.node_id, seen)

    return [SavedObject(c.local_name, [*names(c.node_id, set())]) for c in nodes[parent].children]
