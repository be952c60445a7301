"""Finds the scatters, sorts, kernels, all-gathers and stored arrays in parsed HLO."""

import dataclasses
import math
import re
from collections.abc import Iterator
from pathlib import Path

from jgs.hlo._compile import Program
from jgs.hlo._parse import Computation, Frame, Instruction, Module
from jgs.hlo._report import AllGather, Intermediate, Report, Scatter, Sort

_PACKAGE = Path(__file__).parents[1]
_JGS_FOLDERS = (_PACKAGE, _PACKAGE.parent / "pallas_kernels")
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
# These opcodes write no memory of their own.
_VIEWS = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "reshape", "opt-barrier"}
# The last step of the C++ sort, and which of its results holds the sorted keys.
_COUNTING_SORT, _COUNTING_SORT_KEYS = "jgs_cpu_order", 2
_RADIX_SORT = "jgs_sort_count0"  # The first launch of jgs's sort on a GPU.


@dataclasses.dataclass(frozen=True)
class _Site:
    """An instruction, with its computation and the calls that lead there, innermost first."""

    instruction: Instruction
    computation: Computation
    callers: tuple[Instruction, ...]

    @property
    def is_fused(self) -> bool:
        return any(caller.opcode == "fusion" for caller in self.callers)


def report_on(program: Program) -> Report:
    module = Module(program.text)
    sites = list(_walk(module, module.entry, ()))
    return Report(
        platform=program.platform,
        compiled=program.compiled,
        note=program.note,
        scatters=tuple(filter(None, (_scatter(module, each, program.platform) for each in sites))),
        sorts=tuple(filter(None, (_sort(module, each) for each in sites))),
        custom_calls=tuple(
            _call_name(each.instruction) for each in sites if each.instruction.opcode == "custom-call"
        ),
        temp_bytes=program.temp_bytes,
        intermediates=tuple(sorted(_intermediates(module, sites), key=lambda array: -array.bytes)),
        text=program.text,
        all_gathers=() if _is_explicit(program) else tuple(_all_gathers(module, sites)),
    )


def _walk(module: Module, computation: Computation, callers: tuple[Instruction, ...]) -> Iterator[_Site]:
    """Every instruction that runs. A lowered program still holds others, whose results nothing reads."""
    effects = [name for name, each in computation.instructions.items() if _has_effect(module, each)]
    live = computation.ancestors([computation.root, *effects])
    for instruction in live:
        yield _Site(instruction, computation, callers)
        for name in instruction.callees:
            yield from _walk(module, module.computations[name], (instruction, *callers))


def _has_effect(module: Module, instruction: Instruction) -> bool:
    return "custom_call_has_side_effect=true" in instruction.attributes or any(
        _has_effect(module, inner)
        for name in instruction.callees
        for inner in module.computations[name].instructions.values()
    )


def _scatter(module: Module, site: _Site, platform: str) -> Scatter | None:
    instruction = site.instruction
    if instruction.opcode == "while" and _operation(instruction).startswith("scatter"):
        # XLA has turned it into a loop over the updates, which carries a counter and then the target.
        dtype, shape = instruction.results[1]
        return Scatter(shape, dtype, False, False, False, _source(module, site))
    if instruction.opcode != "scatter":
        return None
    dtype, shape = instruction.results[0]
    updates = site.computation.ancestors(instruction.operands[len(instruction.results) + 1 :])
    return Scatter(
        shape,
        dtype,
        sorted=instruction.attribute("indices_are_sorted") == "true",
        atomic=platform in ("cuda", "rocm") and instruction.attribute("unique_indices") != "true",
        fused_gather=site.is_fused and any(each.opcode == "gather" for each in updates),
        source=_source(module, site),
    )


def _sort(module: Module, site: _Site) -> Sort | None:
    instruction = site.instruction
    target = instruction.attribute("custom_call_target") if instruction.opcode == "custom-call" else ""
    if instruction.opcode == "sort":
        kind, keys = "xla", 0
    elif target == _COUNTING_SORT:
        kind, keys = "jgs", _COUNTING_SORT_KEYS
    elif target and _RADIX_SORT in instruction.attributes:
        kind, keys = "jgs", 0
    elif re.search("cub.*sort", target, re.IGNORECASE):
        kind, keys = "cub", 0
    else:
        return None
    dtype, shape = instruction.results[keys]
    return Sort(shape, dtype, kind, _source(module, site))


def _call_name(instruction: Instruction) -> str:
    target = instruction.attribute("custom_call_target")
    if "triton" not in target:
        return target
    if named := re.search(r'[ {]name = \\?"([\w.-]+)\\?"', instruction.attributes):
        return named[1]
    # jax-triton compresses its configuration, but jgs calls each kernel in a scope of the kernel's name.
    scopes = re.findall(r"(?<!jit\()\bjgs_\w+", instruction.attribute("op_name"))
    return scopes[-1] if scopes else target


def _is_explicit(program: Program) -> bool:
    """Whether the arguments are on a mesh without Auto axes, where any all-gather was asked for."""
    meshes = [aval.sharding.mesh for aval in program.traced.jaxpr.in_avals if hasattr(aval, "sharding")]
    return any(mesh.explicit_axes for mesh in meshes) and not any(mesh.auto_axes for mesh in meshes)


def _all_gathers(module: Module, sites: list[_Site]) -> Iterator[AllGather]:
    """The all-gathers that XLA has put before jgs's kernels, each with the first kernel that reads it."""
    seen: set[str] = set()
    for site in sites:
        call = site.instruction
        if call.opcode != "custom-call" or not _call_name(call).startswith("jgs_"):
            continue
        pending = [] if "shard_map" in call.attribute("op_name") else list(call.operands)
        while pending:
            step = site.computation.instructions[pending.pop()]
            if step.name in seen or step.opcode in ("custom-call", "dot") or not step.results:
                continue
            seen.add(step.name)
            if not step.opcode.startswith("all-gather"):
                # A copy, a transpose or a mask may stand between the two, and keeps the number of elements.
                inputs = (site.computation.instructions[name] for name in step.operands)
                pending += [each.name for each in inputs if _sizes(each) & _sizes(step)]
            else:
                for dtype, shape in step.results:
                    yield AllGather(shape, dtype, _call_name(call), _source(module, site))


def _sizes(instruction: Instruction) -> set[int]:
    return {math.prod(array.shape) for array in instruction.results}


def _intermediates(module: Module, sites: list[_Site]) -> Iterator[Intermediate]:
    returned = set(_returned(module.entry, module.entry.root))
    for site in sites:
        instruction = site.instruction
        only_calls = instruction.callees and instruction.opcode != "fusion"
        if site.is_fused or only_calls or instruction.opcode in _VIEWS:
            continue
        named = _named(module, instruction)
        operation = _call_name(named) if named.opcode == "custom-call" else _operation(named)
        source = _source(module, dataclasses.replace(site, instruction=named))
        for index, array in enumerate(instruction.results):
            if array.bytes and (instruction.name, index) not in returned:
                yield Intermediate(array.shape, array.dtype, array.bytes, operation, source)


def _named(module: Module, instruction: Instruction) -> Instruction:
    """The instruction if it has an `op_name`, and otherwise the last instruction fused into it that does."""
    parts = [part for name in instruction.callees for part in module.computations[name].instructions.values()]
    return next((each for each in (instruction, *reversed(parts)) if each.attribute("op_name")), instruction)


def _returned(computation: Computation, name: str) -> list[tuple[str, int]]:
    """For each array in an instruction's result, the instruction that wrote it and its index there."""
    instruction = computation.instructions[name]
    if instruction.opcode not in _VIEWS or not instruction.operands:
        return [(name, index) for index in range(len(instruction.results))]
    arrays = [array for operand in instruction.operands for array in _returned(computation, operand)]
    if instruction.opcode == "get-tuple-element":
        return arrays[int(instruction.attribute("index")) :][:1]
    return arrays


def _operation(instruction: Instruction) -> str:
    """The JAX primitive, if XLA has kept its name."""
    return instruction.attribute("op_name").rpartition("/")[2] or instruction.opcode


def _source(module: Module, site: _Site) -> str:
    """The innermost line of the user's own code. Failing that, one of another package, and then of jgs."""

    def distance(frame: Frame) -> int:
        path = Path(frame.file)
        if any(path.is_relative_to(folder) for folder in _JGS_FOLDERS):
            return 2
        return int(frame.file.startswith("<frozen") or not _LIBRARY_FOLDERS.isdisjoint(path.parts))

    frames = [frame for each in (site.instruction, *site.callers) for frame in module.frames(each)]
    nearest = min(frames, key=distance, default=None)
    return "" if nearest is None else f"{nearest.file}:{nearest.line}"
