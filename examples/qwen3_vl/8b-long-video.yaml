# For 1 node(s) of 8 GPU(s) with 80 GB each. A step is four packs of 128K tokens, each of which can be one video.
model:
  hf-model: Qwen/Qwen3-VL-8B-Instruct
  max-pixels: 786432  # 768 tokens an image, or a pair of frames
  # Up to 960 frames, which share 120,000 tokens. A token is 32 x 32 pixels of two frames.
  processor-kwargs: '{"videos_kwargs": {"max_frames": 960, "size": {"shortest_edge": 4096, "longest_edge": 245760000}}}'
  freeze: [vision]
training:
  bf16: true
  num-workers: 2
  seq-length: 131072
  global-batch-size: 4
  train-epochs: 1
  lr: 1e-5
  lr-decay-style: cosine
  lr-warmup-fraction: 0.03
  recompute-granularity: full
layout:
  tensor-model-parallel-size: 2
  sequence-parallel: true
  context-parallel-size: 4
  cp-comm-type: p2p
  use-distributed-optimizer: true
