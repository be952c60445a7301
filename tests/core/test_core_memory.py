"""Temporary memory follows the edges and the output, and never a table of which few rows are read."""

import inspect
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sample_graphs
from operations import (
    OPERATIONS,
    assert_close,
    each_operation,
    expected_with_gradients,
    stack,
    widen,
    with_gradients,
)

import jgs

ROWS, BATCH = 1 << 23, 16
# T is the axis of a table. The other letters are those of `operations`.
SIZES = {"T": ROWS, "N": 6, "E": 40, "H": 2, "D": 5, "K": 3, "2": 2, "1": 1}
# For each function: its positional arrays, its indices, and choices for its options.
_REDUCE = {"reduce": ["sum", "mean", "max"], "num_segments": [6]}
_SEGMENTS = ("EHD", "E", {"num_segments": [6]})
FUNCTIONS = {
    "gather_segment_reduce": ("THD edge_weight=EH", "2E", _REDUCE),
    "gather_scatter": ("THD edge_weight=E", "2E", _REDUCE),
    "gather_segment_matmul": (
        "TD DK edge_weight=E",
        "2E",
        _REDUCE
        | {"reduce": ["sum", "mean"], "strategy": ["auto", "fused", "aggregate_first", "transform_first"]},
    ),
    "propagate": ("THD NHD E", "2E", _REDUCE | {"reduce": ["sum", "mean", "max", "none"]}),
    "edge_dot": ("THD THD", "2E", {}),
    "gather": ("THD", "E", {}),
    "gat_attention": ("TH NH THD", "2E", {}),
    "gatv2_attention": ("THD NHD HD", "2E", {}),
    "dot_product_attention": ("NHD THD THD", "2E", {}),
    "take_along_axis": ("TD", "E1", {"axis": [0]}),
    "scatter_add": ("TD updates=ED", "E", {}),
    "scatter": ("TD updates=ED", "E", {}),
    "segment_reduce": ("EHD", "E", _REDUCE),
    **{f"segment_{name}": _SEGMENTS for name in ("sum", "mean", "max", "min", "softmax")},
    **{f"global_{name}_pool": ("ED", "E", {"size": [6]}) for name in ("sum", "add", "mean", "max")},
}
TYPES = [("float32",) * 2, ("bfloat16",) * 2, ("float16", "float32"), ("int8",) * 2, ("int32", "float32")]
TRANSFORMS = ["none", "vmap", "vmap", "grad(vmap)", "vmap(grad)"]


def propagate(x, y, weight, edges, **options):
    return jgs.propagate(lambda x, y, w: x * y + w, edges, source=x, destination=y, edge=weight, **options)


def public(name):
    if name == "propagate":
        return propagate
    return getattr(jgs if hasattr(jgs, name) else jgs.nn, name)


def test_every_function_with_a_backend_is_covered():
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    modules = jgs, jgs.nn, jgs.linen, jgs.distributed, jgs.hlo, jgs.datasets
    members = {name: getattr(module, name) for module in modules for name in module.__all__}
    functions = {name for name, member in members.items() if inspect.isfunction(member)}
    with_backend = {name for name in functions if "backend" in inspect.signature(members[name]).parameters}
    # The first two only make calls of the others, and the rest take no table.
    assert with_backend - {"fuse", "fusion_report", "optimize", "knn_graph", "radius_graph"} == set(FUNCTIONS)


def draw_call(name, seed, backend):
    """A function of `(arrays, indices)`, abstract arguments, the size of its results, and a description."""
    rng = np.random.default_rng([zlib.crc32(name.encode()), seed])
    operands, index_axes, choices = FUNCTIONS[name]
    keywords, axes = zip(*(word.rpartition("=")[::2] for word in operands.split()), strict=True)
    options = {key: values[rng.integers(len(values))] for key, values in choices.items()}
    (table_type, other_type), transform = TYPES[seed % len(TYPES)], rng.choice(TRANSFORMS)
    if "strategy" in options and table_type.startswith("int"):
        options["strategy"] = "auto"
    *mapped, maps_indices = rng.integers(2, size=len(axes) + 1).astype(bool) & (transform != "none")
    maps_indices |= transform != "none" and not any(mapped)

    def shape(letters, dtype, has_batch):
        return jax.ShapeDtypeStruct([BATCH] * int(has_batch) + [SIZES[axis] for axis in letters], dtype)

    arrays = [
        shape(letters, table_type if "T" in letters else other_type, has)
        for letters, has in zip(axes, mapped, strict=True)
    ]
    # The gradient of a table is as large as the table, so it could hide a copy unless the batch shares it.
    moving = [
        place
        for place, array in enumerate(arrays)
        if jnp.issubdtype(array.dtype, jnp.floating)
        and ("T" not in axes[place] or (transform == "grad(vmap)" and not mapped[place]))
    ]

    def call(arrays, indices):
        positional = [array for key, array in zip(keywords, arrays, strict=True) if not key]
        named = {key: array for key, array in zip(keywords, arrays, strict=True) if key}
        return public(name)(*positional, indices, **named, **options, backend=backend)

    def vmap(function):
        return jax.vmap(function, ([0 if has else None for has in mapped], 0 if maps_indices else None))

    def grad(function):
        def gradients(arrays, indices):
            def loss(moved):
                return (function([moved.get(*pair) for pair in enumerate(arrays)], indices) ** 2).sum()

            return jax.grad(loss)({place: arrays[place] for place in moving})

        return gradients if moving else function

    function = {
        "none": call,
        "vmap": vmap(call),
        "grad(vmap)": grad(vmap(call)),
        "vmap(grad)": vmap(grad(call)),
    }
    arguments = arrays, shape(index_axes, "int32", maps_indices)
    results = jax.eval_shape(
        lambda *given: (function[transform](*given), (vmap(call) if "vmap" in transform else call)(*given)),
        *arguments,
    )
    elements = sum(result.size for result in jax.tree.leaves(results))
    return function[transform], arguments, elements, f"{transform} of {name} with {options} on {arguments}"


def temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def _cases():
    for number, name in enumerate(FUNCTIONS):
        for seed in range(20 if "T" in FUNCTIONS[name][0] else 2):
            is_quick = "T" in FUNCTIONS[name][0] and seed in (number % 5, 5 + (number + 2) % 5)
            yield pytest.param(name, seed, marks=() if is_quick else pytest.mark.exhaustive)


@pytest.mark.thorough
@pytest.mark.parametrize("name, seed", list(_cases()))
@pytest.mark.slow
def test_memory_follows_the_edges_and_the_output(name, seed, backend):
    if backend == "cpu" and name in ("gather_scatter", "take_along_axis", "scatter_add", "scatter"):
        backend = "auto"
    function, arguments, results, description = draw_call(name, seed, backend)
    # The edges get one byte for each row of a table, which is over 300 times their messages.
    assert temporary_bytes(function, *arguments) < ROWS + 4 * 4 * results, description


@pytest.mark.parametrize("rows", [100_000, 10_000_000])
def test_a_batch_of_look_ups_copies_nothing(rows):
    table = jax.ShapeDtypeStruct((rows, 128), "float32")
    ids, edges = jax.ShapeDtypeStruct((256, 1000), "int32"), jax.ShapeDtypeStruct((256, 2, 1000), "int32")
    for function, arguments in (
        (jgs.gather, (table, ids)),
        (lambda table, edges: jgs.gather_segment_reduce(table, edges, num_segments=10), (table, edges)),
        (lambda data, ids: jgs.segment_sum(data, ids, 10), (table.update(shape=(1000, 128)), ids)),
    ):
        # One array of messages would take 512 bytes for each id.
        assert temporary_bytes(jax.vmap(function, (None, 0)), *arguments) < 100 * ids.size


# The values on the routes that tall tables take.

TALL = [sample_graphs.small(seed, size=(150, 70, 29)) for seed in range(2)]


@pytest.mark.parametrize("maps", ["edges", "last array", "first array"])
@each_operation(thorough="max-E gatv2", exhaustive=True)
@pytest.mark.slow
def test_batches_on_a_tall_table(op, maps, backend):
    """The gradients of each member, and their sums for what the members share."""
    name = {"edges": None, "first array": next(iter(op.axes)), "last array": list(op.axes)[-1]}[maps]
    graphs = TALL if name is None else TALL[:1] * 2
    draws = jax.tree.map(np.nan_to_num, [op.draw(graph, seed) for seed, graph in enumerate(graphs)])
    members = [{key: (drawn if key == name else draws[0][0])[key] for key in drawn} for drawn, _ in draws]
    cotangents = [cotangent for _, cotangent in draws]
    each = stack([expected_with_gradients(op, *one) for one in zip(members, graphs, cotangents, strict=True)])
    summed = {key: array if key == name else array.sum(0) for key, array in each[1].items()}

    function, axes = (
        op.bind(TALL[0], backend),
        ({key: 0 if key == name else None for key in op.axes}, None if name else 0),
    )
    arrays = members[0] | ({name: stack(members)[name]} if name else {})
    edges = TALL[0].index if name else stack([graph.index for graph in TALL])

    @jax.jit
    def run(*inputs):
        return jax.vmap(with_gradients(function), (*axes, 0))(*inputs), with_gradients(
            jax.vmap(function, axes)
        )(*inputs)

    assert_close(run(arrays, edges, stack(cotangents)), (each, (each[0], summed)), slack=5)


@each_operation(thorough="max-E dot transform_first-sum-E fused-mean-E", exhaustive=True)
def test_a_tall_half_table_among_float32_operands(op, backend):
    """Its gradient is rounded once."""
    arrays, cotangent = op.draw(TALL[0])
    name = next((key for key, axes in op.axes.items() if axes[0] == "S"), next(iter(op.axes)))
    arrays[name] = arrays[name].astype(jnp.bfloat16)
    dtype = np.float32 if len(arrays) > 1 else jnp.bfloat16
    cotangent = cotangent.astype(dtype)
    out, gradients = jax.jit(with_gradients(op.bind(TALL[0], backend)))(arrays, TALL[0].index, cotangent)
    expected, expected_gradients = expected_with_gradients(op, arrays, TALL[0], cotangent)
    assert_close(out, expected, dtype)
    for key, array in arrays.items():
        assert_close(gradients[key], expected_gradients[key], array.dtype, note=key)


@pytest.mark.thorough
def test_a_tall_table_of_narrow_integers(backend):
    operations = {name: OPERATIONS[name] for name in ("gather", "sum-E", "max", "mean", "edge_dot")}
    arrays = {
        name: jax.tree.map(lambda array: np.nan_to_num(array).astype(np.int8), op.draw(TALL[0])[0])
        for name, op in operations.items()
    }
    results = jax.jit(
        lambda arrays: {
            name: op.bind(TALL[0], backend)(arrays[name], TALL[0].index) for name, op in operations.items()
        }
    )(arrays)
    for name, op in operations.items():
        assert results[name].dtype == (np.float32 if name == "mean" else np.int8)
        np.testing.assert_allclose(
            widen(results[name]), op.expected(arrays[name], TALL[0])[0], atol=1e-6, err_msg=name
        )
