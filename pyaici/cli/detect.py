"""`aici detect`."""

import argparse
import json
import sys

from vllm_aici.logits.watermark import detect
from vllm_aici.vocabulary import Vocabulary, byte_spec, load_spec

# One text in about 30,000 with no mark comes out this low: a z-score of 4 in a long one.
SIGNIFICANT = 3e-5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="UTF-8 text, or - for standard input")
    parser.add_argument("--key", required=True, help="the key that `watermark` was given")
    parser.add_argument(
        "--tokenizer",
        required=True,
        help="the model's Hugging Face name or path; `bytes` for that of `aici run --local`",
    )
    parser.add_argument("--fraction", type=float, default=0.25, help="as `watermark` was given")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def main(args: argparse.Namespace) -> int:
    source = sys.stdin.fileno() if args.file == "-" else args.file
    with open(source, encoding="utf-8-sig", closefd=args.file != "-") as file:
        text = file.read()
    vocabulary = Vocabulary(byte_spec() if args.tokenizer == "bytes" else load_spec(args.tokenizer))
    found = detect(vocabulary.tokenize(text, special=False), args.key, args.fraction)
    marked = found.p_value < SIGNIFICANT
    if args.json:
        print(json.dumps({**found._asdict(), "watermarked": marked}))
    else:
        print(f"{found.green} of {found.scored} distinct pairs of tokens are green")
        print(f"z-score {found.z_score:.2f}, p-value {found.p_value:.2g}")
        print("watermarked" if marked else "no watermark found")
    return 0
