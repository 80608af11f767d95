"""The updates that Megatron's optimizer cannot make for stock models: Muon, and AdamW with bf16 moments."""
