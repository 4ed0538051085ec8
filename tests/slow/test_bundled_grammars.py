"""Random sentences of each bundled grammar must pass a real parser."""

import csv
import io
import random
import re
import sqlite3
import tomllib
from contextlib import closing
from xml.etree import ElementTree

import pycparser
import pytest

from tests.constraint_tools import BYTES, matches, vocabulary_of, walk
from vllm_aici.generation import grammars, yacc
from vllm_aici.generation.constraints import LarkConstraint


def check_c(text):
    # pycparser reads preprocessed text.
    hidden = r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)')|#include.*|//.*|(?s:/\*.*?\*/)"""
    pycparser.CParser().parse(re.sub(hidden, lambda match: match[1] or " ", text))


def check_sql(text):
    with closing(sqlite3.connect(":memory:")) as database:
        try:
            database.execute("EXPLAIN " + text)
        except sqlite3.OperationalError as error:
            # Unknown names are no fault of the grammar.
            assert not re.search("syntax error|unrecognized token|incomplete input", str(error))


def check_toml(text):
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        assert re.match("Cannot (overwrite|declare|mutate|redefine)|Duplicate", str(error))


def check_csv(text):
    rows = list(csv.reader(io.StringIO(text, newline=""), strict=True))
    assert len(rows) >= 2 and len(set(map(len, rows))) == 1


def check_markdown_table(text):
    rows = [re.split(r"(?<!\\)\|", line)[1:-1] for line in text.rstrip("\n").split("\n")]
    assert len(rows) >= 3 and len(set(map(len, rows))) == 1
    assert all(re.fullmatch(" ?:?-+:? ?", cell) for cell in rows[1])


def check_latex(text):
    closers = {"{": "}", "\\left": "\\right", "\\begin": "\\end"}
    stack = []
    for lexeme in re.findall(r"\\[A-Za-z]+|\\.|.", text):
        if lexeme in closers:
            stack.append(closers[lexeme])
        elif lexeme in closers.values():
            assert stack.pop() == lexeme
    assert not stack


C_SAMPLE = r"""#include <stdio.h>
struct point { int x, y; };
/* Sum. */
static unsigned long sum(const int *values, int n) {
    unsigned long total = 0;
    for (int i = 0; i < n; i++) total += values[i] * -2; // doubled
    if (!total && n > 1) printf("none %c\n", 'x'); else return (long)1.5e3;
    return total;
}
"""
SQL_SAMPLE = """SELECT u.name, COUNT(*) AS n
FROM users u LEFT JOIN orders o ON o.user_id = u.id
WHERE u.age >= 18 AND u.city IN ('Oslo', 'O''Hare') GROUP BY u.name ORDER BY n DESC LIMIT 5;"""

# The checker, characters that bring a walk to its end, a typical text, and a faulty one.
CASES = {
    "c": (check_c, ";;;;;;)))]}}}{(=x1\n", C_SAMPLE, "int main() { returnx 1; }"),
    "sql": (check_sql, ")'\" x1,", SQL_SAMPLE, "SELECT a FROM from"),
    "toml": (
        check_toml,
        "=\"']}\n1-",
        '# app\n[db.main]\nports = [80, 443]\n\nday = 2024-02-29\nx = { y = "z" }\n',
        "day = 2023-02-29\n",
    ),
    "xml": (
        ElementTree.fromstring,
        '<>/"',
        '<list>\n <item id="1">A &amp; B</item><item/></list>',
        "<list></item>",
    ),
    "csv": (check_csv, ',\n\n"', 'a,b\n1,"x, ""y"""\n', "a,b\n1,2,3\n"),
    "markdown-table": (
        check_markdown_table,
        "|\n",
        "| a | b |\n|---|:---:|\n| 1 | 2 |\n",
        "| a | b |\n|---|\n| 1 | 2 |\n",
    ),
    "latex-math": (
        check_latex,
        "\\}}}r)",
        r"\int_0^{\infty} \frac{\sin x}{\left(x^2\right)} dx",
        r"\alphax",
    ),
}


def lark_of(name):
    dialect, source = grammars.bundled(name)
    return yacc.to_lark(source) if dialect == "yacc" else source


@pytest.mark.parametrize("name", grammars.NAMES)
def test_typical_text_is_accepted_and_faulty_text_is_not(name):
    check, _, good, bad = CASES[name]
    check(good)
    assert matches(LarkConstraint(vocabulary_of("byte-level"), lark_of(name)), good)
    assert not matches(LarkConstraint(vocabulary_of("byte-level"), lark_of(name)), bad)


@pytest.mark.parametrize("name", grammars.NAMES)
def test_random_sentences_parse(name):
    check, favoured, _, _ = CASES[name]
    lark, rng = lark_of(name), random.Random(0)
    texts = [walk(LarkConstraint(BYTES, lark), rng, favoured, 60, 500) for _ in range(60)]
    finished = [text.decode() for text in texts if text is not None]
    assert len(finished) >= 15
    for text in finished:
        print(repr(text))
        check(text)
