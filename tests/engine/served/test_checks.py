"""Bans and failed checks on the real model, against what it writes with no controller."""

import json
import unicodedata

import pytest

CONTACTS = "Contact: jane@acme.com\n" * 3 + "Contact:"
COLOURS = '["red", "red", "blue"]\n' * 3


def complete(server, prompt, controller=None, arg=None, body=(), **options):
    xargs = {"vllm_xargs": {"controller": controller, "controller_arg": json.dumps(arg)}}
    return server.openai.completions.create(
        model=server.model,
        prompt=prompt,
        temperature=0,
        extra_body=(xargs if controller else {}) | dict(body),
        **{"max_tokens": 24} | options,
    )


def summary(completion):
    (choice,) = completion.choices
    return choice.text, choice.finish_reason, completion.usage.completion_tokens


@pytest.mark.parametrize("cut", [{"max_tokens": 1}, {"max_tokens": 5}, {"stop": "."}])
def test_a_cut_tail_is_released_if_innocent_and_dropped_if_not(server, cut):
    stock = summary(complete(server, CONTACTS, **cut))
    assert stock[0] and " jane@acme.com".startswith(stock[0])

    def under_ban(regex):
        return summary(complete(server, CONTACTS, "ban-phrases", {"regexes": [regex]}, **cut))

    assert under_ban(r"\w+@\w+\.org") == stock
    assert under_ban(r"\w+@\w+\.com")[:2] == ("", stock[1])


def test_a_ban_reads_escapes_and_accents_as_a_reader_does(server):
    def choose(values, *phrases):
        body = {"structured_outputs": {"json": {"enum": values}}}
        reply = complete(server, "A greeting:", "ban-phrases", {"phrases": phrases}, body)
        return json.loads(reply.choices[0].text)

    for values in ['say "hi"', 'say "bye"'], ["cafe\u0301", "the\u0301"]:
        first = choose(values, "zzz")
        assert {first, choose(values, unicodedata.normalize("NFC", first))} == {*values}


def test_a_repeated_item_gives_way_to_the_models_next_choice(server):
    pair = {"type": "array", "items": {"type": "string"}, "minItems": 2, "maxItems": 2}
    stock = complete(server, COLOURS, body={"structured_outputs": {"json": pair}})
    assert json.loads(stock.choices[0].text) == ["red", "red"]
    (ranked,) = complete(server, COLOURS + '["red", "', max_tokens=1, logprobs=2).choices
    (second,) = ranked.logprobs.top_logprobs[0].keys() - {"red"}

    ours = complete(server, COLOURS, "json", {"schema": pair | {"uniqueItems": True}}, logprobs=2)
    assert json.loads(ours.choices[0].text) == ["red", second]
    # The client sees the model's own probabilities there, and not what was left of them.
    listed = ours.choices[0].logprobs
    seen = listed.top_logprobs[listed.tokens.index(second)]
    assert seen == pytest.approx(ranked.logprobs.top_logprobs[0], abs=0.2)


def test_a_repeated_key_gives_way_to_another_or_the_end(server):
    prompt = '{"red": 1, "red": 2, "blue": 3}\n' * 3
    assert complete(server, prompt, max_tokens=9).choices[0].text.count('"red"') == 2
    schema = {"type": "object", "additionalProperties": {"type": "integer"}, "maxProperties": 2}
    text = complete(server, prompt, "json", {"schema": schema}).choices[0].text
    first, *others = (key for key, _ in json.loads(text, object_pairs_hook=list))
    assert first == "red" and not any(key.startswith("red") for key in others)
