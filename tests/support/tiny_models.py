"""Real model classes with tiny random weights, and a Qwen-style tokenizer that needs no download."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from llmv_rl.criteria import BUILT_IN

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for c in m.content %}{% if c.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ c.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
SPECIAL = ["endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]

SIZES = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=2)
# Weights large enough that a wrong mask or position moves a score far past the tolerance.
TEXT = SIZES | dict(head_dim=16, initializer_range=0.15, max_position_embeddings=8192)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
SLIDING = dict(sliding_window=24, layer_types=["sliding_attention", "full_attention", "sliding_attention"])
HYBRID = dict(
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
)
SHARED_EXPERT = dict(shared_expert_intermediate_size=32)
HYBRID_EXPERTS = HYBRID | EXPERTS | SHARED_EXPERT
LONG_FROM = 150
LONG_ROTARY = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 8, long_factor=[4.0] * 8)

TEXT_MODELS = {
    "llama": ("llama", {}),
    "llama_biased": ("llama", dict(attention_bias=True, mlp_bias=True)),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen3_sliding": ("qwen3", SLIDING | dict(use_sliding_window=True)),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
    "mistral": ("mistral", dict(sliding_window=90)),
    "smollm3": ("smollm3", dict(no_rope_layers=[1, 0, 1])),
    "smollm3_sliding": ("smollm3", SLIDING | dict(no_rope_layers=[0, 1, 0], use_sliding_window=True)),
    "gemma3_text": ("gemma3_text", SLIDING),
    "qwen3_next": ("qwen3_next", HYBRID_EXPERTS),
    "qwen3_5_text": ("qwen3_5_text", HYBRID),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", HYBRID_EXPERTS),
    "gpt2": ("gpt2", None),
    "phi": ("phi", {}),
    "phi3": ("phi3", dict(sliding_window=60)),
    "phi3_long": ("phi3", dict(original_max_position_embeddings=LONG_FROM, rope_parameters=LONG_ROTARY)),
    "olmo": ("olmo", dict(clip_qkv=1.0)),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", SLIDING),
    "granite": ("granite", dict(logits_scaling=0.5, embedding_multiplier=3.0, attention_multiplier=0.1)),
    "gemma2": ("gemma2", SLIDING | dict(final_logit_softcapping=3.0, attn_logit_softcapping=2.0)),
    "mixtral": ("mixtral", dict(num_local_experts=4, sliding_window=60)),
    "qwen2_moe_sliding": ("qwen2_moe", EXPERTS | SLIDING | dict(use_sliding_window=True, **SHARED_EXPERT)),
    "llama_dynamic": ("llama", dict(rope_parameters=dict(rope_type="dynamic", factor=2.0, rope_theta=1e4))),
}

_TOWER = dict(depth=2, num_heads=2, patch_size=8, initializer_range=0.1)
_QWEN3_TOWER = _TOWER | dict(hidden_size=32, intermediate_size=48, out_hidden_size=64, num_position_embeddings=16)
VISION_MODELS = {
    "qwen2_vl": ({}, _TOWER | dict(embed_dim=32, hidden_size=64)),
    "qwen2_5_vl": ({}, _TOWER | dict(hidden_size=32, intermediate_size=48, out_hidden_size=64, window_size=32)),
    "qwen3_vl": ({}, _QWEN3_TOWER | dict(deepstack_visual_indexes=[0, 1])),
    "qwen3_vl_moe": (EXPERTS, _QWEN3_TOWER | dict(deepstack_visual_indexes=[0, 1])),
    "qwen3_5": (HYBRID, _QWEN3_TOWER),
    "qwen3_5_moe": (HYBRID_EXPERTS, _QWEN3_TOWER),
}


@cache
def _trained_vocabulary():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    data = BUILT_IN["math"].parent.parent
    texts = [*BUILT_IN.values(), *data.glob("templates/*.txt"), *data.glob("templates/paper/*")]
    corpus = [path.read_text() for path in texts] + [" A B C T Yes No\nYes\nNo"] * 9
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = [f"<|{name}|>" for name in SPECIAL]
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(sorted(corpus), trainer)
    tokenizer.add_tokens(["<think>", "</think>"])  # Added but not special, as in Qwen3.
    return tokenizer.to_str()


def tiny_tokenizer():
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_vocabulary()),
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHAT_TEMPLATE,
    )


def _vocabulary(tokenizer):
    return dict(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=tokenizer.eos_token_id, pad_token_id=0)


def tiny_text_model(name="qwen3", seed=0, **overrides):
    """A model and its tokenizer."""
    tokenizer = tiny_tokenizer()
    model_type, settings = TEXT_MODELS[name]
    settings = dict(n_embd=32, n_layer=2, n_head=2, initializer_range=0.15) if settings is None else TEXT | settings
    config = transformers.AutoConfig.for_model(model_type, **settings | _vocabulary(tokenizer) | overrides)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).eval(), tokenizer


def tiny_vision_model(name="qwen3_vl", seed=0):
    """A Qwen-VL and its processor."""
    tokenizer = tiny_tokenizer()
    text, tower = VISION_MODELS[name]
    rope = dict(rope_type="default", rope_theta=100.0, mrope_section=[4, 2, 2], partial_rotary_factor=1.0)
    ids = {name: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in SPECIAL}
    config = transformers.AutoConfig.for_model(
        name,
        text_config=TEXT | text | _vocabulary(tokenizer) | dict(rope_parameters=rope),
        vision_config=tower,
        image_token_id=ids["image_pad"],
        video_token_id=ids["video_pad"],
        vision_start_token_id=ids["vision_start"],
        vision_end_token_id=ids["vision_end"],
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    older = name.startswith("qwen2")
    processor = (transformers.Qwen2VLProcessor if older else transformers.Qwen3VLProcessor)(
        image_processor=transformers.Qwen2VLImageProcessor(
            patch_size=8, size=dict(shortest_edge=16 * 16, longest_edge=64 * 64)
        ),
        video_processor=(transformers.Qwen2VLVideoProcessor if older else transformers.Qwen3VLVideoProcessor)(),
        tokenizer=tokenizer,
        chat_template=CHAT_TEMPLATE,
    )
    return model, processor


def with_random_norms(model):
    """A new model's norms are all ones and its biases zeros, which would hide one that is dropped or misplaced."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn(len(parameter), generator=generator)
    return model


def answering(model, tokenizer):
    """Make a random model favour the scales' tokens. A judge that puts next to nothing on them is refused."""
    answers = {"Yes", "No", *"123456789ABCDEFGHIJKLMNOPQRST"}
    favoured = [token for token in range(len(tokenizer)) if tokenizer.decode([token]).strip() in answers]
    model.get_input_embeddings().weight.data[:, 0] = 100 * model.config.initializer_range
    model.lm_head.weight.data[:, 0] = 0
    model.lm_head.weight.data[favoured, 0] = 0.5
    return model, tokenizer


def saved(folder, model, processor):
    """Save a model where `from_pretrained` finds it, and give the path."""
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
