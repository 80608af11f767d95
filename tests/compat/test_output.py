import warnings

from megamm.compat.output import hidden_import_warnings


def test_a_filter_that_a_module_sets_outlasts_the_hiding_of_its_import():
    with warnings.catch_warnings(record=True, action="always") as shown:
        with hidden_import_warnings():
            warnings.filterwarnings("ignore", "harmless")
            warnings.warn("an absent kernel", stacklevel=1)
        warnings.warn("harmless", stacklevel=1)
        warnings.warn("serious", stacklevel=1)
    assert [str(warning.message) for warning in shown] == ["serious"]
