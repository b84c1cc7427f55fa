"""The reference for the in-process backend: each prompt alone, through the library's own template and forward."""

import torch
from PIL import Image

from llmv_rl.backends.base import Prompt, Reading
from llmv_rl.trajectory import Frame


class IndependentBackend:
    def __init__(self, model, processor):
        self.model, self.processor = model, processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.vocabulary = self.tokenizer.batch_decode([[index] for index in range(len(self.tokenizer))])

    def read(self, prompts, scale):
        ids = [[i for i, text in enumerate(self.vocabulary) if text in scale.spellings(s)] for s in scale.tokens]
        return [self._read(prompt, ids) for prompt in prompts]

    def _read(self, prompt, ids):
        content, images = prompt.text, {}
        if prompt.frames:
            content = [
                {"type": "image"} if isinstance(part, Frame) else {"type": "text", "text": Prompt((part,), "").text}
                for part in prompt.parts
            ]
            images = {"images": [[Image.fromarray(frame.pixels) for frame in prompt.frames]]}
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        inputs = self.processor(text=[text + prompt.prefill], **images, add_special_tokens=False, return_tensors="pt")
        with torch.no_grad():
            belief = self.model(**inputs.to(self.model.device)).logits[0, -1].double().softmax(0)
        probabilities = [belief[spellings].sum().item() for spellings in ids]
        return Reading(probabilities, sum(probabilities), inputs["input_ids"].shape[1])
