"""Reading the trace of a step on a GPU."""

import pytest

from benchmarks.gpu.kernel_times import busy_seconds, kernels_in, kind_of


def test_the_gpu_is_busy_while_any_stream_is_and_the_host_does_not_count():
    spans = [("cpu_op", 0, 900), ("kernel", 100, 100), ("gpu_memcpy", 150, 100), ("kernel", 160, 10)]
    spans += [("gpu_user_annotation", 100, 500), ("gpu_memset", 500, 50)]
    events = [{"cat": category, "name": "x", "ts": start, "dur": duration} for category, start, duration in spans]
    kernels = kernels_in({"traceEvents": [{"name": "process_name"}, *events]})
    assert len(kernels) == 4
    assert busy_seconds(kernels) == pytest.approx(200e-6)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128, cutlass::bfloat16_t>>", "attention"),
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", "matmul"),
        ("triton_poi_fused__to_copy_mul_silu_0", "compiled"),
        ("void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor>", "optimizer"),
        ("Memcpy HtoD (Pinned -> Device)", "copy or fill"),
        ("void at::native::vectorized_elementwise_kernel<4, CUDAFunctor_add<float>>", "other"),
    ],
)
def test_a_kernels_name_gives_its_kind(name, kind):
    assert kind_of(name) == kind
