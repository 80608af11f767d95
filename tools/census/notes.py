"""What a trial cannot see of a model type, and a trainer must know."""

_BY_GROUP = {
    "apertus1p5": "media become discrete tokens, and the head covers only the text's part of the vocabulary",
    "blip-2 instructblip": "the processor puts the image's tokens before the text; forward needs an image",
    "blip-2 chameleon fuyu git instructblip instructblipvideo": "the chat template is the tokenizer's",
    "chameleon emu3": "an image becomes discrete tokens inside forward",
    "cosmos3_edge": "the processor needs return_mm_token_type_ids=True, and return_metadata=True for video",
    "deepseek_ocr2 got_ocr2 phi4_multimodal voxtral": "the number of media tokens is fixed in code, so rows are long",
    "fast_vlm gemma3n perception_lm": "needs timm, whose tower `narrow` leaves whole",
    "fun_asr_nano granite_speech granite_speech_plus": "needs torchaudio",
    "fuyu": "the processor puts the image before the text, and drops the first token, which must be a space",
    "git": "the image is a prefix that input_ids do not show, so logits are longer; its own loss fails without one",
    "got_ocr2 pp_chart2table qwen3_asr": "the processor refuses a row without media, so text rows use the tokenizer",
    "got_ocr2": "the tower has no global attention here, which would be slow on its 4096 patches",
    "idefics": "its own loss fails with additional_vocab_size above 0, which published models have, so it is 0 here",
    "instructblip instructblipvideo": "the processor gives the Q-Former the whole text, and so the answer",
    "instructblipvideo": "the processor takes the video as `images`, and assumes 4 frames",
    "kosmos-2 kosmos-2.5": "the processor puts the image's tokens before the text; forward needs an image",
    "kyutai_speech_to_text": "forward takes no sound: input_ids are [batch, frame, 1 + codebooks], a text token beside "
    "the codec's codes, so a row needs text aligned to frames, which the trial makes up",
    "llama4": "the processor returns bf16 pixels, which the model does not cast",
    "minimax_m3_vl": "the processor must be called with do_resize=True, or a video's sides must be multiples of 28",
    "muse_glimmer muse_spark": "the processor must be called with return_metadata=True for video",
    "nemotron_h_omni": "get_output_embeddings() gives None; the head is language_model.lm_head",
    "paligemma paligemma+gemma2": "all of `text` is a bidirectional prefix, so the answer must be passed as `suffix`",
    "phimoe": "the router has a gradient only with router_jitter_noise, which makes it random, so it has none here",
    "pp_chart2table": "the chat template writes every image token, and the processor expands none",
    "qwen2_5_omni qwen3_omni_moe": "only `.thinker` has a forward, and paths start there; it has no talker here",
    "vibevoice_asr": "forward adds random noise to the acoustic features",
    "voxtral voxtral_realtime": "needs mistral-common and soundfile; it has no Jinja template",
    "voxtral": "sound goes only through apply_chat_template(continue_final_message=True), which writes no end token",
    "voxtral_realtime": "sound is added to every position, so a row needs a token for each frame; these are made up",
}


def notes_on(name: str) -> list[str]:
    return [note for names, note in _BY_GROUP.items() if name in names.split()]
