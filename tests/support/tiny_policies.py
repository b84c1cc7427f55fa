"""Real lerobot policies, shrunk, and saved as a checkpoint for LIBERO is."""

import torch
import transformers
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.policies.pi0 import modeling_pi0
from lerobot.policies.pi05 import modeling_pi05
from tokenizers import Tokenizer, models, pre_tokenizers

WIDTH = 16
WORDS = ["<pad>", "<unk>", "pick", "up", "the", "ketchup", "and", "put", "it", "in", "tray", "basket"]
IMAGE_TOKENS = {"fake_image_token": "<fake>", "global_image_token": "<global>", "image_token": "<image>"}


def statistics(mean, std):
    """Quantiles one standard deviation either way make pi0.5's normalisation equal the others'."""
    return {"mean": mean, "std": std, "q01": mean - std, "q99": mean + std}


STATS = {
    "observation.state": statistics(torch.linspace(-0.2, 0.5, 8), torch.linspace(0.5, 1.5, 8)),
    "action": statistics(torch.linspace(-0.3, 0.3, 7), torch.linspace(0.1, 0.4, 7)),
}


def shrink_gemma(monkeypatch):
    """lerobot hard-codes the sizes, so they must stay patched while the checkpoint is loaded."""
    gemma = modeling_pi0.GemmaConfig(width=WIDTH, depth=2, mlp_dim=32, num_heads=8, num_kv_heads=1, head_dim=8)
    paligemma = modeling_pi0.PaliGemmaForConditionalGenerationWithPiGemma

    def small_paligemma(config):
        vision = config.vision_config
        vision.hidden_size = vision.intermediate_size = vision.projection_dim = WIDTH
        vision.num_hidden_layers, vision.num_attention_heads = 1, 2
        return paligemma(config=config)

    for module in (modeling_pi0, modeling_pi05):
        monkeypatch.setattr(module, "get_gemma_config", lambda variant: gemma)
        monkeypatch.setattr(module, "PaliGemmaForConditionalGenerationWithPiGemma", small_paligemma)


def save_smolvlm(folder, tokenizer):
    """The config and the processor that SmolVLA builds its backbone from."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = sizes | {"model_type": "llama", "vocab_size": 32, "head_dim": 8, "num_key_value_heads": 1, "pad_token_id": 0}
    vision = sizes | {"image_size": 64, "patch_size": 16}
    transformers.SmolVLMConfig(text_config=text, vision_config=vision, pad_token_id=0).save_pretrained(folder)
    pictures, videos = transformers.SmolVLMImageProcessor(), transformers.SmolVLMVideoProcessor()
    transformers.SmolVLMProcessor(pictures, tokenizer, videos).save_pretrained(folder)


def save_policy(folder, kind):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", extra_special_tokens=IMAGE_TOKENS
    )
    if kind == "smolvla":
        save_smolvlm(folder / "words", tokenizer)
        settings = {"vlm_model_name": str(folder / "words"), "num_vlm_layers": 2, "resize_imgs_with_padding": (64, 64)}
    else:
        tokenizer.save_pretrained(folder / "words")
        settings = {"text_tokenizer_name": str(folder / "words")}

    image = PolicyFeature(FeatureType.VISUAL, (3, 256, 256))
    config = make_policy_config(
        kind,
        input_features={
            "observation.images.image": image,
            "observation.images.image2": image,
            "observation.state": PolicyFeature(FeatureType.STATE, (8,)),
        },
        output_features={"action": PolicyFeature(FeatureType.ACTION, (7,))},
        empty_cameras=1,
        device="cpu",
        **settings,
    )
    torch.manual_seed(0)
    policy = get_policy_class(kind)(config).eval()
    for name, weight in policy.named_parameters():
        if "norm.dense" in name:  # pi0.5's gates start at zero, which would hide its inputs from its actions.
            torch.nn.init.normal_(weight, std=0.3)
    processors = make_pre_post_processors(config, dataset_stats=STATS)
    for part in (policy, *processors):
        part.save_pretrained(folder)
    return policy, *processors
