"""Seeded images and sounds, and the processors that the seeded models read them with."""

import numpy as np
import torch

from tests.engine.configs import AUDIO_POSITIONS
from tests.engine.jobs import IMAGE_SIDE, IMAGE_TOKENS, VOCABULARY

SAMPLE_RATE = 16000
IMAGE_MARK = VOCABULARY - 3
"""Where a prompt's image goes."""
_GEMMA_WORDS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
_LAST_WORDS = [*("\n" * count for count in range(1, 5)), *_GEMMA_WORDS.values()]
PLAIN_TOKENS = VOCABULARY - len(_LAST_WORDS)


def _image(seed):
    from PIL import Image

    pixels = np.random.default_rng(seed).integers(256, size=(IMAGE_SIDE, IMAGE_SIDE, 3))
    return Image.fromarray(pixels.astype(np.uint8))


def _sound(seed):
    """A sweep, so that every frame differs."""
    seconds = np.linspace(0, 1, SAMPLE_RATE, endpoint=False)
    return np.sin(seconds**2 * 3000 * (1 + seed)).astype(np.float32)


def _vocabulary():
    words = [*(f"w{index}" for index in range(PLAIN_TOKENS)), *_LAST_WORDS]
    return {word: index for index, word in enumerate(words)}


def save_processor(model_type, folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(_vocabulary(), unk_token="w0"))
    if model_type.endswith("bert"):
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    elif model_type == "gemma3":
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, extra_special_tokens=_GEMMA_WORDS
        )
        images = transformers.Gemma3ImageProcessor(size={"height": IMAGE_SIDE, "width": IMAGE_SIDE})
        processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=IMAGE_TOKENS)
        processor.save_pretrained(folder)
    elif model_type == "whisper":
        names = dict.fromkeys(("unk_token", "bos_token", "eos_token", "pad_token"), "w1")
        tokenizer = transformers.WhisperTokenizer(vocab=_vocabulary(), merges=[], **names)
        features = transformers.WhisperFeatureExtractor(chunk_length=AUDIO_POSITIONS // 50)
        transformers.WhisperProcessor(features, tokenizer).save_pretrained(folder)


def save_chat_tokenizer(folder):
    """Token 7 is the word "w7", and a chat is its messages' words."""
    import tokenizers
    import transformers

    vocabulary = {f"w{index}": index for index in range(VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    tokenizer.save_pretrained(folder)


def engine_prompt(request):
    """`request` as vLLM takes it."""
    prompt = request.prompt
    text = {"prompt": prompt} if isinstance(prompt, str) else {"prompt_token_ids": list(prompt)}
    if request.salt is not None:
        text["cache_salt"] = request.salt
    if request.sound is not None:
        sound = {"audio": (_sound(request.sound), SAMPLE_RATE)}
        return {"encoder_prompt": {"prompt": "", "multi_modal_data": sound}, "decoder_prompt": text}
    if request.images:
        text["multi_modal_data"] = {"image": [_image(seed) for seed in request.images]}
    return text


def model_inputs(path, request, token_ids):
    """The same, as transformers takes it. `token_ids` has each image's tokens in place."""
    if request.sound is None and not request.images:
        return {"input_ids": token_ids}
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(path)
    if request.images:
        images = processor.image_processor([_image(seed) for seed in request.images])
        return {
            "input_ids": token_ids,
            "pixel_values": torch.tensor(np.stack(images["pixel_values"])),
            "token_type_ids": (token_ids == VOCABULARY - 1).long(),
        }
    features = processor.feature_extractor(
        _sound(request.sound), sampling_rate=SAMPLE_RATE, return_tensors="pt"
    )
    return {"decoder_input_ids": token_ids, "input_features": features["input_features"]}
