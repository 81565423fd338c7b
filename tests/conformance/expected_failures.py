"""The cases that flowrt does not pass, each with its reason. One that is fixed fails the suite."""

import pytest

_RANDOM = "the stored output comes from another random stream"
_GRADIENT = "Gradient is for training, and flowrt only infers"
_TINY = "the expansion rounds 1 + tiny to 1 before its Log; the stored output is LogSoftmax's own"

_EXPANDED_LOG_SOFTMAX = [
    f"logsoftmax_small_log_probability_float{bits}_axis_{axis}_expanded{version}"
    for bits in (16, 32, 64)
    for axis in (-1, 0, 1)
    for version in ("", "_ver18")
]

# These draw ten values, which now and then match the stored ones by chance.
_UNSEEDED = ("bernoulli", "bernoulli_double", "bernoulli_double_expanded", "bernoulli_expanded")

UNSUPPORTED = {
    "gradient_of_add": _GRADIENT,
    "gradient_of_add_and_mul": _GRADIENT,
}

EXPECTED_FAILURES = {
    **UNSUPPORTED,
    **dict.fromkeys(_EXPANDED_LOG_SOFTMAX, _TINY),
    "attention_4d_causal_fp16_expanded": (
        "the stored output rounds to float16 at each step of Softmax, and flowrt rounds once; "
        "2 of 192 elements differ by two units in the last place"
    ),
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the stored output counts the cells that ceil_mode hangs past the padding; ONNX Runtime "
        "and PyTorch do not, and models exported from PyTorch depend on that"
    ),
    **dict.fromkeys([*_UNSEEDED, "bernoulli_seed", "bernoulli_seed_expanded"], _RANDOM),
}

# These fail only while float16 is rounded after each node, as it is without rewrites.
PASS_WHEN_WIDENED = {name for name in EXPECTED_FAILURES if "float16" in name or "fp16" in name}


def expect_failure(request, case, reasons, raises):
    if case.name in reasons:
        request.applymarker(
            pytest.mark.xfail(
                reason=reasons[case.name], raises=raises, strict=case.name not in _UNSEEDED
            )
        )
