import random

import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from llmv_rl.backends.encoding import PieceTokenizer

WORDS = [
    "of",
    "the",
    "sum",
    "so",
    "it's",
    "É",
    "e\u0301",
    "12",
    "$x$",
    "<b>",
    ".",
    " ",
    " ",
    " ",
    " ",
    "\n",
    "\n",
    "\t",
]
QWEN_SPLIT = r"(?i:'s|'t|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN = pre_tokenizers.Sequence(
    [pre_tokenizers.Split(Regex(QWEN_SPLIT), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
)
# The splitter, the normaliser, added tokens, and whether texts may be cut.
TOKENIZERS = {
    "gpt2": (pre_tokenizers.ByteLevel(add_prefix_space=False), None, ["<b>"], True),
    "qwen": (QWEN, normalizers.NFC(), ["<b>"], True),
    "metaspace": (pre_tokenizers.Metaspace(prepend_scheme="first"), None, [], True),
    "merges_across_words": (pre_tokenizers.Metaspace(split=False), None, [], False),
    "marks_the_start": (QWEN, normalizers.Prepend("#"), [], False),
    "added_phrase": (QWEN, None, ["so of"], False),
    "added_word_that_strips": (QWEN, None, [AddedToken("of", rstrip=True)], False),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_pieces_give_the_ids_of_the_whole_text_and_are_tokenised_once(name):
    rng = random.Random(0)
    texts = ["".join(rng.choices(WORDS, k=rng.randrange(80))) for _ in range(300)]
    texts += ["\nof the sum" * 500 + ending for ending in WORDS]
    raw = Tokenizer(models.BPE())
    raw.pre_tokenizer, normalizer, added, may_cut = TOKENIZERS[name]
    if normalizer:
        raw.normalizer = normalizer
    raw.train_from_iterator(texts[:300], trainers.BpeTrainer(vocab_size=200, show_progress=False))
    raw.add_tokens(added)
    characters = []

    class Counting(transformers.PreTrainedTokenizerFast):
        def __call__(self, batch, **options):
            characters.extend(map(len, batch))
            return super().__call__(batch, **options)

    found = PieceTokenizer(Counting(tokenizer_object=raw))(texts)
    assert [ids.tolist() for ids in found] == [raw.encode(text).ids for text in texts]
    assert (sum(characters) < 0.5 * sum(map(len, texts))) == may_cut
