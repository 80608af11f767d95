"""Every patch to Megatron and torch. Importing a module here changes nothing: each patch is a call.

A call may be repeated: the latest counts.
"""
