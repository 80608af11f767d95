import warnings

from megamm.compat.output import hidden_import_warnings, hide_megatron_warnings


def test_a_filter_that_a_module_sets_outlasts_the_hiding_of_its_import():
    with warnings.catch_warnings(record=True, action="always") as shown:
        with hidden_import_warnings():
            warnings.filterwarnings("ignore", "harmless")
            warnings.warn("an absent kernel", stacklevel=1)
        warnings.warn("harmless", stacklevel=1)
        warnings.warn("serious", stacklevel=1)
    assert [str(warning.message) for warning in shown] == ["serious"]


def test_the_deprecation_of_collectives_that_megatron_calls_stays_off_the_console():
    """The messages are torch 2.14's. torch 2.16 has taken them back."""
    with warnings.catch_warnings(record=True, action="always") as shown:
        hide_megatron_warnings()
        for name in ("all_gather_into_tensor", "reduce_scatter_tensor", "reduce_op"):
            warnings.warn(f"`torch.distributed.{name}` is deprecated.", FutureWarning, stacklevel=1)
    assert [str(warning.message) for warning in shown] == ["`torch.distributed.reduce_op` is deprecated."]
