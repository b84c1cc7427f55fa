"""A small tokenizer of bytes, dressed in each of the chat templates that TRL ships."""

import re
from importlib.util import find_spec
from pathlib import Path

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
FAMILIES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))

_MARKER = re.compile(
    r"<[|\uff5c][^\s<>]{1,40}>|<[^\s<>]{1,40}\|>|</?(?:think|user|assistant|\w+_of_\w+)>|\[/?[A-Z_]{4,}\]"
)


def byte_tokenizer(template=None, special=(), added=()):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>")
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens(list(added))
    tokenizer.chat_template = template
    return tokenizer


def tokenizer_of(family, special=True):
    """With `special`, the template's markers are control tokens. Without, they are spelt out like any text."""
    template = (FOLDER / f"{family}.jinja").read_text(encoding="utf-8")
    return byte_tokenizer(template, sorted(set(_MARKER.findall(template))) if special else ())
