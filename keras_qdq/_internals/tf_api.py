"""Everything that keras_qdq needs from TensorFlow and that TensorFlow does not make public."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager import context, execute, record
from tensorflow.python.framework import op_callbacks, op_def_registry
from tensorflow.python.ops.control_flow_v2_func_graphs import WhileBodyFuncGraph
from tensorflow.python.saved_model import save_context

# These ops depend on their graph: for its inputs, its functions, or a custom gradient.
_UNMOVABLE = ("Placeholder", "StatelessIf", "StatelessWhile", "PartitionedCall", "IdentityN")

_Function = TypeVar("_Function", bound=Callable[..., object])


def current_graph() -> tf.Graph | None:
    """The graph that is being built, or None in eager execution."""
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def in_xla() -> bool:
    """Whether XLA will compile the graph that is being built."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def in_export() -> bool:
    """Whether the graph that is being built will be written to a file."""
    if save_context.in_save_context():
        return True
    # Keras traces its endpoints before TensorFlow's save context opens, and sets no flag.
    return any(module_of(frame).startswith("keras.src.export") for frame in callers())


def callers() -> Iterator[types.FrameType]:
    """The frames of this thread, from the innermost out."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def is_recording_gradients() -> bool:
    return bool(record.could_possibly_record())


def needs_gradient(op: tf.Operation, *inputs: int) -> bool:
    """Inside a gradient function: whether anyone asked for the gradient of one of these inputs."""
    unwanted = getattr(op, "skip_input_indices", None) or ()
    return any(index not in unwanted for index in inputs)


def is_loop_body(graph: Any) -> bool:
    return isinstance(graph, WhileBodyFuncGraph)


def scratch_graph() -> contextlib.AbstractContextManager[tf.Graph]:
    """Opens a graph to trace into and throw away. The graph can read eager variables."""
    return tf.__internal__.FuncGraph("scratch").as_default()


@contextlib.contextmanager
def noting_stateful_ops() -> Iterator[list[str]]:
    """Yields a list that collects the random and stateful ops that this thread runs eagerly."""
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
        dtypes, attrs = [y.dtype for y in op.outputs], op.node_def.attr
        return outer._create_op_internal(op.type, list(map(lifted, op.inputs)), dtypes, attrs=attrs)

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
    """Adds hidden arguments to the function being traced. Each call takes them from `read()`."""
    specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, like)
    return tf.compat.v1.get_default_graph().capture_call_time_value(read, specs)


def without_autograph(function: _Function) -> _Function:
    """Spares `function` and its callees AutoGraph's rewriting, which is slow to trace.

    Unlike `tf.autograph.experimental.do_not_convert`, this adds nothing to an eager call.
    """
    function.__dict__["autograph_info__"] = None
    return function


def xla_barrier(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """Returns the tensors behind a barrier, across which XLA fuses nothing.

    The barrier takes as long to translate as forty plain ops do.
    """
    return xla.optimization_barrier(*tensors) if tensors else []


without_tapes = record.stop_recording


def run_eagerly(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """Runs an op of a graph on eager tensors."""
    if op.type == "Const":
        return [tf.constant(tf.get_static_value(op.outputs[0]), op.outputs[0].dtype)]
    attrs = [part for attr in op.op_def.attr for part in (attr.name, op.get_attr(attr.name))]
    count = len(op.outputs)
    return execute.execute(op.type.encode(), count, inputs, tuple(attrs), context.context())


def branch_of(op: tf.Operation, condition: bool) -> Any:
    """Returns the graph that a `tf.cond` runs under this condition."""
    return op._true_graph if condition else op._false_graph


def copy_ops(
    ops: list[tf.Operation], given: dict[str, tf.Tensor], results: list[tf.Tensor]
) -> list[tf.Tensor]:
    """Copies ops into the function being traced. `given` has their inputs, by original name."""
    source, graph = ops[0].graph, tf.compat.v1.get_default_graph()
    definition = source.as_graph_def()
    del definition.node[:]
    definition.node.extend(op.node_def for op in ops)
    for node in definition.node:
        node.input[:] = [name for name in node.input if not name.startswith("^")]
        node.attr.pop("_class", None)
    tensors = {name: graph.capture(x) for name, x in given.items()}
    return tf.import_graph_def(definition, tensors, [y.name for y in results])


class GrowsOnRestore:
    """A mixin for a layer with a variable that a checkpoint may or may not have."""

    grow: Callable[..., None]
    release: Callable[..., None]

    def _checkpoint_adapter(self, path: str) -> None:
        self.release()

    def _lookup_dependency(self, name: str, children: Any = None) -> Any:
        if children is not None:  # Only a restore passes `children`.
            self.grow(name)
        return super()._lookup_dependency(name)  # type: ignore[misc]


class SavedGraph:
    """The objects of a checkpoint that is being restored. Edits change what TensorFlow restores."""

    def __init__(self, restoration: Any) -> None:
        self._restoration, self._nodes = restoration, restoration.object_graph_proto.nodes

    @functools.cached_property
    def _reader(self) -> Any:
        return tf.train.load_checkpoint(self._restoration.save_path_string)

    def children(self, node: int | None) -> dict[str, int]:
        return {} if node is None else {c.local_name: c.node_id for c in self._nodes[node].children}

    def at(self, node: int, keys: tuple[str, ...]) -> int:
        return functools.reduce(lambda parent, key: self.children(parent)[key], keys, node)

    def optimizers(self) -> list[int]:
        keys = {"_variables", "_trainable_variables"}
        return [node for node in range(len(self._nodes)) if keys <= self.children(node).keys()]

    def variable_name(self, node: int) -> str:
        """Returns the name of a node's variable, or "" if the node is not a variable."""
        return "".join(a.full_name or "?" for a in self._nodes[node].attributes[:1])

    def shape(self, node: int) -> tuple[int, ...]:
        return tuple(self._restoration.shape_map[self._nodes[node].attributes[0].checkpoint_key])

    def value(self, node: int) -> np.ndarray:
        return self._reader.get_tensor(self._nodes[node].attributes[0].checkpoint_key)

    def keep_children(self, node: int, names: dict[str, str], *, drops_values: bool = True) -> None:
        """Renames the children of `node` that are in `names`, and drops all other children."""
        children = self._nodes[node].children
        for n in reversed(range(len(children))):
            if children[n].local_name in names:
                children[n].local_name = names[children[n].local_name]
            elif (dropped := children.pop(n).node_id) and drops_values:
                self._drop_values(dropped)

    def _drop_values(self, node: int) -> None:
        del self._nodes[node].attributes[:]
        self.keep_children(node, {})

    def count_as_restored(self, variables: list[Any]) -> None:
        """Marks variables as restored, so that the assertions of the restore's status pass."""
        self._restoration.object_by_proto_id.update({-id(v): v for v in variables})


def tracked_variables(layers: list[Any]) -> list[Any]:
    """Returns all variables that a checkpoint holds for these layers.

    This includes a variable that a tied weight has replaced.
    """
    views = (tf.train.TrackableView(x) for x in layers if hasattr(x, "_trackable_children"))
    return [v for view in views for v in view.descendants() if hasattr(v, "assign")]


class SeesRestore:
    """A mixin for a layer that inspects a checkpoint before TensorFlow restores its children."""

    def before_restore(self, saved: SavedGraph, node: int) -> None:
        raise NotImplementedError

    def _checkpoint_adapter(self, path: str) -> None:
        frame = next(own for own in callers() if "checkpoint_position" in own.f_code.co_varnames)
        position = frame.f_locals["checkpoint_position"]
        self.before_restore(SavedGraph(position.checkpoint), position.proto_id)
