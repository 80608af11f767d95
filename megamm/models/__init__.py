"""The stock model as one pipeline stage that Megatron can drive."""
