# The training of speech.py: the projector alone, on 10 tokens a second.
freeze: [audio, language]
# A row is only the sound and its reply, which halves its length. The export keeps this template.
chat-template: >-
  {% for message in messages %}{% for part in message.content %}{{
  part.text if part.type == 'text' else '<|audio_start|><|audio_pad|><|audio_end|>'
  }}{% endfor %}{{ '<|im_end|>\n' if message.role == 'assistant' else '\n' }}{% endfor %}
seq-length: 256
train-iters: 60
optimizer: muon
muon-nesterov: true
muon-extra-scale-factor: 0.2
lr: 1e-2
lr-warmup-iters: 3
