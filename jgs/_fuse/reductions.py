"""Makes a region of one reduction that the finder leaves: a softmax, a max, a min, or a sum of narrow rows.

The region takes the steps behind the terms that nothing else needs, back to the gathers. It stops at a matrix
product that has to run for each edge, since a message would store that anyway.
"""

from jgs._compiler.program import Step, Value
from jgs._fuse.axes import Axes
from jgs._fuse.feature_indices import has_built_in_index
from jgs._fuse.indexing import NoMatch, Rows, read_rows
from jgs._fuse.labels import Item, Labels
from jgs._fuse.one_edge import WIDE, Use
from jgs._fuse.regions import Region, choose_ends, nodes_of
from jgs._fuse.replacements import Target, check_width
from jgs._fuse.softmaxes import Softmax
from jgs._structure import is_tall
from jgs._structure.dtypes import is_half

Users = dict[Value, set[Item | None]]
# With one number for each node, as in degree normalisation, a scatter is less work than sorting the edges.
_LEAST_WIDTH = 2


def region_of(scatter: Rows, labels: Labels, users: Users, softmax: Softmax | None = None) -> Region | None:
    """None if the terms have to be stored in any case. `users` has every reader but the scatter itself."""
    Target.of(scatter)  # Raises `NoMatch` if no kernel can write there.
    axes = scatter.access.edge_axes
    if len(axes) not in (1, 2) or (scatter.reduce != "sum" and scatter.access.mode != "fill"):
        return None
    terms: list[Use] = [(scatter.step.inputs[2], axes), *([(softmax.score, axes)] if softmax else [])]

    def includes(step: Step, step_axes: Axes) -> bool:
        """XLA fuses narrow arithmetic into its scatter, so a sum takes only the factors of its rows."""
        is_factor = labels.is_view(step) or step.name in ("mul", "div")
        fits = not is_plain_sum or (is_factor and step.outputs[0].aval.size == terms[0][0].aval.size)
        return fits and None not in step_axes and not _gather(step, step_axes, scatter)

    is_plain_sum = scatter.reduce == "sum" and not softmax
    read, steps = labels.follower.collect(terms, includes)
    behind = (_gather(value.step, step_axes, scatter) for value, step_axes in read if value.step)
    gathers = {
        rows.step: rows for rows in behind if rows and (not is_plain_sum or rows.width == scatter.width)
    }
    members, moved = _members(labels, steps, gathers, users)
    members |= {step: axes for step in softmax.copies} if softmax else {}
    read, steps = labels.follower.collect(terms, lambda step, step_axes: members.get(step) == step_axes)
    gathers = {
        step: rows for step, rows in gathers.items() if (step.outputs[0], rows.access.edge_axes) in read
    }
    source, destination, fitting = choose_ends({scatter.step: scatter, **gathers}, scatter.edge_shape)
    gathers = {step: rows for step, rows in gathers.items() if step in fitting}
    if not (gathers or softmax) or scatter.step not in fitting or destination != nodes_of(scatter):
        return None
    check_width(scatter, _LEAST_WIDTH)
    if (
        scatter.reduce != "sum"
        and is_half(scatter.table.aval.dtype)
        and not all(labels.is_view(each) for each, _ in steps)
    ):
        return None  # A kernel would not round the terms, so fewer would tie and share the gradient.
    moved = [step for step, _ in steps if step in moved]
    sums = {scatter.step: scatter}
    return Region(scatter.edge_shape, source, destination, dict(steps), [], gathers, sums, [], moved, softmax)  # type: ignore[arg-type]


def _gather(step: Step, axes: Axes, scatter: Rows) -> Rows | None:
    """The step, if it gathers a row for each of the scatter's edges."""
    try:
        rows = read_rows(step) if step.name == "gather" and not has_built_in_index(step) else None
    except NoMatch:
        return None
    is_alike = rows and (rows.edge_shape, rows.access.edge_axes) == (scatter.edge_shape, axes)
    return rows if rows and is_alike and not is_tall(rows.access.num_rows, rows.num_edges) else None


def _members(
    labels: Labels, steps: list[tuple[Step, Axes]], gathers: dict[Step, Rows], users: Users
) -> tuple[dict[Step, Axes], list[Step]]:
    """The steps that may join the region, and the products among them, which will run for each node."""
    linear, useful, products = set[Step | None](gathers), set[Step | None](gathers), list[Step]()
    for step, axes in steps:
        uses = list(zip(step.inputs, labels.follower(step, axes) or (), strict=True))
        makers = {value.step for value, operand_axes in uses if None not in operand_axes}
        shared = [value for value, operand_axes in uses if {*operand_axes} == {None}]
        readers = {getattr(user, "name", None) for user in users[step.outputs[0]]}
        if (labels.is_view(step) or (step.name, readers) == ("sub", {"concatenate"})) and linear >= makers:
            linear.add(step)
        if step.name == "dot_general" and any(value.aval.size >= WIDE * WIDE for value in shared):
            if not linear >= makers:
                continue
            products.append(step)
        if not useful.isdisjoint(makers) or max(step.outputs[0].shape[len(axes) :], default=1) >= WIDE:
            useful.add(step)
    # A max's derivative compares its terms, so nothing may be computed both here and for another reader.
    members, private = dict[Step, Axes](), set[Item | None]()
    for step, axes in reversed(steps):
        is_private = all(private >= users[value] for value in step.outputs)
        if step in useful and (is_private or labels.is_view(step)):
            members[step] = axes
            private.update([step] * is_private)
    return members, products
