"""Every patch to Megatron and torch. Importing a module here changes nothing: each patch is a call."""
