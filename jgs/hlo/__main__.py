"""`python -m jgs.hlo`: one operation compiled on each back end, side by side."""

import argparse
import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

import jgs
from jgs import _backends
from jgs.hlo import _analyse, _compile
from jgs.hlo._report import Report, array_text, bytes_text, table, times

# Each operation's array arguments before the edges, as a letter for each axis: Nodes, Edges, Features, and
# Heads and their Depth.
_OPERANDS = {
    "gather_segment_reduce": ("NF",),
    "gather_scatter": ("NF",),
    "gather_segment_matmul": ("NF", "FF"),
    "segment_reduce": ("EF",),
    "segment_softmax": ("EF",),
    "gather": ("NF",),
    "edge_dot": ("NF", "NF"),
    "gat_attention": ("NH", "NH", "NHD"),
    "gatv2_attention": ("NHD", "NHD", "HD"),
    "dot_product_attention": ("NHD", "NHD", "NHD"),
}
_TAKE_IDS = ("segment_reduce", "segment_softmax", "gather")
_TAKE_REDUCE = ("gather_segment_reduce", "gather_scatter", "gather_segment_matmul", "segment_reduce")


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.reduce and options.op not in _TAKE_REDUCE:
        parser.error(f"--reduce does not apply to {options.op}. Leave it out.")
    if options.op.endswith("attention") and options.features % options.heads:
        parser.error(f"--features {options.features} must be a multiple of --heads {options.heads}.")
    platform = options.platform or _backends.default_platform()
    reports = {}
    try:
        with jax.enable_x64(options.dtype == "float64"):
            for backend in options.backends or _usual_backends(options.op, platform):
                program = _compile.build(*_call(options, backend), platform)
                reports[backend] = _analyse.report_on(program)
                if options.dump:
                    _dump(program, options.dump, f"{options.op}.{backend}")
    except (ValueError, TypeError, RuntimeError, OSError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")
    print(_title(options))
    for note in dict.fromkeys(report.note for report in reports.values()):
        print(f"{platform}: {note}")
    print(f"\n{_side_by_side(reports)}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jgs.hlo",
        description="Compiles one operation on each back end and shows the programs side by side.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--op", choices=_OPERANDS, default="gather_segment_reduce", help="default: %(default)s")
    add("--reduce", choices=("sum", "mean", "max", "min"), help="default: sum")
    add("--nodes", type=_positive, default=10_000, help="default: %(default)s")
    add("--edges", type=_positive, default=200_000, help="default: %(default)s")
    add("--features", type=_positive, default=64, help="over all heads; default: %(default)s")
    add("--heads", type=_positive, default=4, help="for attention; default: %(default)s")
    add("--dtype", choices=("float32", "float64", "bfloat16", "float16"), default="float32")
    add("--grad", action="store_true", help="include the gradient")
    add("--prepared", action="store_true", help="pass a Graph instead of raw indices")
    add("--backends", type=lambda text: text.split(","), help="comma-separated; default: the platform's")
    add("--platform", choices=_backends.PLATFORMS, help="default: that of JAX's default device")
    add("--dump", type=Path, metavar="DIR", help="write or overwrite each jaxpr, StableHLO and HLO there")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"needs a positive integer, got {text!r}")
    return int(text)


def _usual_backends(op: str, platform: str) -> list[str]:
    left_out = ("pallas_interpret", "cpu") if op == "gather_scatter" else ("pallas_interpret",)
    return [name for name in jgs.available_backends(platform) if name not in left_out]


def _call(options: argparse.Namespace, backend: str) -> tuple[Callable[..., Any], list[Any]]:
    sizes = {"N": options.nodes, "E": options.edges, "F": options.features}
    sizes |= {"H": options.heads, "D": options.features // options.heads}
    arrays = [
        jax.ShapeDtypeStruct(tuple(sizes[axis] for axis in axes), options.dtype)
        for axes in _OPERANDS[options.op]
    ]
    edges: Any = jax.ShapeDtypeStruct((2, options.edges), "int32")
    if options.prepared:
        edges = jax.eval_shape(functools.partial(jgs.prepare, num_nodes=options.nodes), edges)
    elif options.op in _TAKE_IDS:
        edges = jax.ShapeDtypeStruct((options.edges,), "int32")
    keywords = {"backend": backend}
    if options.reduce:
        keywords["reduce"] = options.reduce
    if options.op.startswith("segment_"):
        keywords["num_segments"] = options.nodes

    def forward(arrays: list[Any], edges: Any) -> Any:
        return getattr(jgs, options.op)(*arrays, edges, **keywords)

    def with_gradient(arrays: list[Any], edges: Any, cotangent: Any) -> Any:
        out, pull_back = jax.vjp(lambda arrays: forward(arrays, edges), arrays)
        return out, pull_back(cotangent)

    if options.grad:
        return with_gradient, [arrays, edges, jax.eval_shape(forward, arrays, edges)]
    return forward, [arrays, edges]


def _dump(program: _compile.Program, folder: Path, stem: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    texts = {
        "jaxpr": str(program.traced.jaxpr),
        "stablehlo.mlir": program.lowered.as_text(),
        "optimised.hlo" if program.compiled else "lowered.hlo": program.text,
    }
    for suffix, text in texts.items():
        (folder / f"{stem}.{suffix}").write_text(text, encoding="utf-8")


def _title(options: argparse.Namespace) -> str:
    name = options.op + (f" ({options.reduce})" if options.reduce else "")
    return (
        f"{name}{' with its gradient' * options.grad}: {options.nodes:,} nodes, {options.edges:,} "
        f"{'prepared' if options.prepared else 'raw'} edges, {options.features} {options.dtype} features"
    )


def _side_by_side(reports: dict[str, Report]) -> str:
    columns = [_column(report) for report in reports.values()]
    rows = [["", *reports]]
    for title in columns[0]:
        lines = itertools.zip_longest([title], *(column[title] for column in columns), fillvalue="")
        rows += map(list, lines)
    return table(rows)


def _column(report: Report) -> dict[str, list[str]]:
    calls = collections.Counter(report.custom_calls)
    return {
        "scatters": [str(len(report.scatters))],
        "  atomic": [str(sum(scatter.atomic for scatter in report.scatters))],
        "  with a fused gather": [str(sum(scatter.fused_gather for scatter in report.scatters))],
        "sorts": [str(len(report.sorts))],
        "custom calls": list(itertools.starmap(times, calls.items())) or ["none"],
        "temp memory": [bytes_text(report.temp_bytes)],
        "largest intermediate": [array_text(array) for array in report.intermediates[:1]] or ["none"],
    }


if __name__ == "__main__":
    main()
