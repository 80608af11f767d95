# For 2 node(s) of 8 GPU(s) with 80 GB each.
model:
  hf-model: Qwen/Qwen3-Omni-30B-A3B-Instruct
  max-pixels: 786432  # 768 tokens an image, or a pair of frames
  processor-kwargs: '{"use_audio_in_video": true}'
  freeze: [vision, audio]
training:
  bf16: true
  num-workers: 6
  seq-length: 8192
  global-batch-size: 64
  train-epochs: 1
  lr: 5e-6
  lr-decay-style: cosine
  lr-warmup-fraction: 0.03
  recompute-granularity: full
layout:
  expert-model-parallel-size: 8
  pipeline-model-parallel-size: 2
  use-distributed-optimizer: true
