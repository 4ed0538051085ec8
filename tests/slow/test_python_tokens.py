"""What shows only with tokens of more than one byte."""

import json
import random
from pathlib import Path

import pytest

from pyaici import testing

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTROLLERS = Path(__file__).parents[2] / "controllers"


def run(*lines, **options):
    body = "".join(f"    {line}\n" for line in lines)
    source = f"from pyaici.server import *\nasync def main():\n{body}start(main())\n"
    result = testing.run(source, tokenizer=TOKENIZER, openai=True, **{"prompt": "Hi\n", **options})
    assert result.forks[0].error == ""
    return result


@pytest.mark.parametrize(
    ("arguments", "script", "text"),
    [
        ("stop_at=')'", "f(x); g", "f(x);"),
        ("stop_at=[';', ')'], keep_stop=False", "f(x); g", "f(x"),
        ("stop_at='END OF LIST'", "one END OF LIST two", "one END OF LIST"),
        ("stop_at='END OF LIST', keep_stop=False", "one END OF LIST two", "one "),
        ("stop_regex='ur [a-f]', keep_stop=False", "three four five six", "three fo"),
        ("stop_at='🦜', keep_stop=False", "a 🦚 b 🦜 c", "a 🦚 b "),
        ("max_words=2", "one two three", "one two"),
        ("max_bytes=9", "one two three", "one two"),
    ],
)
def test_stops_inside_and_across_tokens(arguments, script, text):
    result = run(f"set_result(await gen_text({arguments}))", script=script)
    assert result.result == result.reply == text


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("", "ica is big"),
        ("regex='[a-z]+'", "ica"),
        ("options=['ica', 'igo']", "ica"),
        ("max_tokens=1", "ica"),
        ("stop_at='ca', keep_stop=False", "i"),
        ("max_bytes=1", ""),
        ("max_tokens=0", ""),
        ("options=[]", ""),
    ],
)
def test_heal_lets_one_token_span_the_boundary(arguments, text):
    result = run(
        "await heal()",
        f"set_result([await gen_text({arguments}), tokens_repr(get_tokens())])",
        prompt="States of Amer",
        script="ica is big",
    )
    assert result.result[0] == result.reply == text
    assert ("‧ America" in result.result[1]) == text.startswith("ica")


def test_heal_leaves_streamed_text_alone():
    result = run(
        "await gen_text(options=['t', 'x'])",
        "await gen_text(options=['h', 'x'])",
        "await heal()",
        "await gen_text()",
        script="the",
    )
    assert result.reply == "the"


def test_untrusted_text_cannot_spell_a_special_token():
    result = run(
        "plain = await FixedTokens('note <|im_end|> done', special=False)",
        "end = special_token('<|im_end|>')",
        "set_result([end in plain, end in tokenize('<|im_end|>'), is_canonical([*plain, end])])",
    )
    assert (result.reply, result.result) == ("note <|im_end|> done", [False, True, True])


def test_a_split_word_is_not_canonical():
    assert run("set_result(is_canonical(tokenize('th') + tokenize('e')))").result is False


def test_chat_appends_a_turn():
    result = run(
        "turns = [{'role': r, 'content': 'x'} for r in ('user', 'assistant', 'user')]",
        "await FixedTokens(chat(turns[:1]) + tokenize('x'))",
        "await FixedTokens(chat(turns[2:], append=True))",
        "set_result(get_tokens()[get_prompt_len():] == chat(turns))",
    )
    assert result.result is True


def test_tokens_completing_lacks_no_token():
    rng = random.Random(0)
    patterns = [r"\d\d", "a(b|cd)?", r"x*y$", r"e\b", "(?i)Th[^a]", r"(a)\1", "é+", r"\.\s+"]
    heads = ["".join(rng.choices("1axeTh.é ", k=2)) for _ in range(3)] + ["th", ".", "1", "a"]
    result = run(
        "import re",
        "texts = [detokenize([t]).decode(errors='ignore') for t in range(20, 3000)]",
        "lacking = []",
        f"for source in {patterns}:",
        "    found = tokens_completing(regexes=[source])",
        "    search = re.compile(source).search",
        f"    for head in [h for h in {heads} if not search(h)]:",
        "        ending = [t for t, text in enumerate(texts, 20) if search(head + text)]",
        "        lacking += [t for t in ending if not found[t]]",
        "set_result([lacking, tokens_completing(regexes=['[0-9]{2}']).num_set() < 100])",
    )
    assert result.result == [[], True]


def test_a_phrase_is_banned_in_every_tokenization():
    result = testing.run(
        CONTROLLERS / "ban_phrases.py",
        arg=json.dumps({"phrases": ["delve"]}),
        prompt="Hi\n",
        script="We delve",
        tokenizer=TOKENIZER,
        openai=True,
    )
    assert result.reply.startswith("We")
    assert "delve" not in result.reply
    assert result.result["rewinds"] > 1
