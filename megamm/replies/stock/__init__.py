"""The whole stock model, for what the stages cannot do: a teacher's scores, a draft, and transformers' `generate`."""
