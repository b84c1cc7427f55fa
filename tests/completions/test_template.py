import re

import pytest

from llmv_rl.completions.template import ChatTemplate
from support.templates import FAMILIES, byte_tokenizer, tokenizer_of

ASKED = [{"role": "user", "content": "What is 6 x 7?"}]
# What each family's models generate before and after their thinking, written down from their documentation.
SPELLINGS = {
    "gptoss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    "muse": (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
    "inkling": ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
    "mistral_(large|medium)": ("[THINK]", "[/THINK]"),
    "gemma4|diffusion_gemma": ("<|channel>thought\n", "\n<channel|>"),
    "": ("<think>\n", "\n</think>\n\n"),
}


def read(template, text, opened=False):
    passages = template.passages(text, opened)
    return [(each.is_thinking, template.clean(text[each.start : each.end])) for each in passages]


def ending_of(tokenizer):
    """What the template writes after a reply."""
    for content in ("Forty-two.", [{"type": "text", "text": "Forty-two."}]):
        try:
            text = tokenizer.apply_chat_template([*ASKED, {"role": "assistant", "content": content}], tokenize=False)
        except Exception:
            continue
        if "Forty-two." in text:
            return text.partition("Forty-two.")[2].partition("<|start_header_id|>")[0]
    raise AssertionError("The template rendered no reply.")


@pytest.mark.parametrize("family", FAMILIES)
def test_thinking_is_told_from_the_reply_in_every_family(family):
    opening, closing = next(spelling for name, spelling in SPELLINGS.items() if re.match(name, family))
    for special in (True, False):
        tokenizer = tokenizer_of(family, special)
        stop = ending_of(tokenizer)
        for kwargs in ({}, {"enable_thinking": True, "thinking": True}, {"enable_thinking": False}):
            template = ChatTemplate.of(tokenizer, kwargs)
            prompt = template.render(ASKED, add_generation_prompt=True)
            opened = template.opens_thinking(ASKED)
            assert "What is 6 x 7?" in prompt
            assert opened == template.opens_thinking(prompt) == prompt.rstrip().endswith(opening.strip())

            thought = ("" if opened else opening) + "Maybe 48."
            (is_thinking, thinking), reply = read(template, f"{thought}{closing}It is 42.{stop}", opened)
            assert is_thinking and thinking.endswith("Maybe 48.") and "<" not in thinking
            assert reply == (False, "It is 42.")
            # Wherever it is cut off before its reply, a generation has none.
            for markup in ["", *(closing[: found.end()] for found in re.finditer(r"[>\]]|assistant|\Z", closing))]:
                assert read(template, thought + markup, opened) == [(True, thinking)]
            assert read(template, f"It is 42.{stop}<pad><pad>") == [(False, "It is 42.")]


@pytest.mark.parametrize(
    ("family", "kwargs", "opened"),
    [
        ("qwen3", {}, False),
        ("qwen3_thinking_2507", {}, True),
        ("qwen3_5_think", {}, True),
        ("qwen3_5_think", {"enable_thinking": False}, False),
        ("qwen3_5_nothink", {"enable_thinking": True}, True),
        ("deepseek_r1_distill", {}, True),
        ("deepseekv3_v5", {}, False),
        ("deepseekv3_v5", {"thinking": True}, True),
        ("olmo3_think", {}, True),
        ("gemma4_v10", {}, False),
    ],
)
def test_the_template_and_its_options_decide_whether_thinking_is_open(family, kwargs, opened):
    assert ChatTemplate.of(tokenizer_of(family), kwargs).opens_thinking(ASKED) == opened


def test_a_prompt_opens_thinking_only_where_the_policy_goes_on():
    template = ChatTemplate.of(tokenizer_of("qwen3"))
    prompt = template.render([{"role": "user", "content": "Begin with <think>"}], add_generation_prompt=True)
    assert not template.opens_thinking(prompt)
    assert template.opens_thinking(prompt + "<think>\nFirst,")
    assert not template.opens_thinking(prompt + "<think>\nFirst.</think>So")
    assert template.opens_thinking("User: What is 6 x 7?\nAssistant: <think>")


def test_a_call_on_another_channel_is_no_thinking_and_names_its_tool():
    template = ChatTemplate.of(tokenizer_of("gptoss"))
    text = (
        "<|channel|>analysis<|message|>Look it up.<|end|>"
        "<|start|>assistant<|channel|>analysis to=python<|message|>6 * 7<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.search<|message|>{"q": 1}<|call|>'
    )
    first, second, call = read(template, text)
    assert (first, second) == ((True, "Look it up."), (True, "6 * 7"))
    assert not call[0] and "functions.search" in call[1] and call[1].endswith('{"q": 1}')
    assert read(template, text.partition("functions")[0]) == [first, second]


@pytest.mark.parametrize(
    "tags", [("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"), ("<|START_THINKING|>", "<|END_THINKING|>")]
)
def test_added_tokens_serve_where_there_is_no_template(tags):
    template = ChatTemplate.of(byte_tokenizer(special=tags))
    assert read(template, f"{tags[0]}maybe 3{tags[1]}12</s>") == [(True, "maybe 3"), (False, "12")]
    assert not template.opens_thinking(ASKED)


def test_a_tokenizer_that_can_only_decode():
    class Decoder:
        def decode(self, ids, **options):
            return "".join(map(chr, ids))

    template = ChatTemplate.of(Decoder())
    assert read(template, "<think>maybe 3</think>12") == [(True, "maybe 3"), (False, "12")]
    assert not template.is_control(0) and not template.opens_thinking(ASKED)


def test_control_tokens_go_and_words_stay_apart():
    tokenizer = byte_tokenizer(special=["<|answer|>"], added=["<tool_call>"])
    template = ChatTemplate.of(tokenizer)
    assert template.clean("maybe 3<|answer|><pad>12 <pad>apples<tool_call></s>") == "maybe 3\n\n12 apples<tool_call>"
    assert [template.is_control(each) for each in tokenizer.encode("a<|answer|><tool_call>")] == [False, True, False]


def test_code_keeps_its_indentation():
    template = ChatTemplate.of(tokenizer_of("mistral_large_4"))
    assert read(template, "[THINK]Hm.[/THINK]\n\n    return 42\n</s>")[1] == (False, "    return 42")


def test_a_template_is_learnt_once_and_again_when_it_changes():
    tokenizer = tokenizer_of("qwen3")
    assert ChatTemplate.of(tokenizer) is ChatTemplate.of(tokenizer, {})
    tokenizer.chat_template = tokenizer_of("qwen3_thinking_2507").chat_template
    assert ChatTemplate.of(tokenizer).opens_thinking(ASKED)
