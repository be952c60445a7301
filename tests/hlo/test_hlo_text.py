"""The parser on forms of HLO that a machine without a GPU does not produce. The text is written by hand."""

import jax
import pytest

from jgs.hlo import Scatter, Sort, _analyse, _compile

HLO = r"""HloModule example

FileNames
1 "/home/caf\303\251/model.py"
2 "/env/site-packages/library/layer.py"

FileLocations
1 {file_name_id=1 function_name_id=1 line=7 end_line=7 column=1 end_column=9}
2 {file_name_id=2 function_name_id=1 line=90 end_line=90 column=1 end_column=9}

StackFrames
1 {file_location_id=1 parent_frame_id=FIRST}
2 {file_location_id=2 parent_frame_id=SECOND}

%fused (p: bf16[8,4], q: s32[64,1]) -> bf16[8,4] {
  %p = bf16[8,4]{1,0} parameter(0)
  %q = s32[64,1]{1,0} parameter(1)
  %rows = bf16[64,4]{1,0} gather(%p, %q), offset_dims={1}
  %ids = s32[64,1]{1,0} gather(%q, %q), offset_dims={1}
  %half = bf16[64,4]{1,0} multiply(%rows, %rows)
  %ones = bf16[64,4]{1,0} constant({...})
  %first = bf16[8,4]{1,0} scatter(%p, %q, %half), indices_are_sorted=true, metadata={stack_frame_id=2}
  ROOT %second = bf16[8,4]{1,0} scatter(%first, %ids, %ones), unique_indices=true
}

%step (s: (s32[], bf16[8,4])) -> (s32[], bf16[8,4]) {
  ROOT %s = (s32[], bf16[8,4]{1,0}) parameter(0)
}

ENTRY %main (x: bf16[8,4], i: s32[64,1]) -> (bf16[8,4], f32[999]) {
  %x = bf16[8,4]{1,0} parameter(0)
  %i = s32[64,1]{1,0} parameter(1)
  %a = (u16[64]{0}, s32[64]{0}, u8[700]{0}) custom-call(%i), custom_call_target="__cub$DeviceRadixSort"
  %b = (u32[64]{0}, u8[1]{0}) custom-call(%a), custom_call_target="xla.gpu.ext.cub_sort_pairs"
  %c = f32[2]{0} custom-call(%b), custom_call_target="__cublas$gemm"
  %d = (f32[500]{0}, f32[999]{0}) custom-call(%c), custom_call_target="triton_kernel_call_ffi", SCOPE
  %e = f32[999]{0} get-tuple-element(%d), index=1
  %dead = f32[5000]{0} sort(%e), dimensions={0}
  %f = bf16[8,4]{1,0} fusion(%x, /*index=1*/%i), kind=kInput, calls=%fused
  %g = (s32[], bf16[8,4]{1,0}) while(%f), condition=%step, body=%step, metadata={op_name="f/scatter-add"}
  %h = bf16[8,4]{1,0} get-tuple-element(%g), index=1
  ROOT %out = (bf16[8,4]{1,0}, f32[999]{0}) tuple(%h, %e)
}
""".replace("SCOPE", 'metadata={op_name="jit(jgs_reduce_messages)/jgs_spmm_max/jit(jgs_inner)/triton_call"}')


def report_on(text):
    return _analyse.report_on(
        _compile.Program("cuda", jax.jit(abs).trace(1.0), None, text, True, 0, "example")
    )


@pytest.mark.parametrize("shift", [0, 1])
def test_gpu_forms(shift):
    report = report_on(HLO.replace("FIRST", str(shift)).replace("SECOND", str(1 + shift)))
    assert report.scatters == (
        Scatter((8, 4), "bf16", sorted=True, atomic=True, fused_gather=True, source="/home/café/model.py:7"),
        Scatter((8, 4), "bf16", sorted=False, atomic=False, fused_gather=False, source=""),
        Scatter((8, 4), "bf16", sorted=False, atomic=False, fused_gather=False, source=""),
    )
    assert report.sorts == (Sort((64,), "u16", "cub", ""), Sort((64,), "u32", "cub", ""))
    assert report.custom_calls[2:] == ("__cublas$gemm", "jgs_spmm_max") and report.kernels == (
        "jgs_spmm_max",
    )
    assert [array.bytes for array in report.intermediates[:2]] == [2000, 700]


def test_text_that_cannot_be_read_is_not_reported_as_empty():
    with pytest.raises(ValueError, match="no entry computation"):
        report_on("module @main {\n}")
