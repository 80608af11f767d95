"""The stock model as one pipeline stage that Megatron can drive."""

from megamm.compat import megatron_import  # noqa: F401
