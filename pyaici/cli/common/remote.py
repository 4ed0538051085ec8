"""A run on a server, shown as it goes."""

import argparse
from contextlib import closing
from typing import Unpack

from pyaici.cli.common.display import Display
from pyaici.client import Client, Controller, RunOptions
from pyaici.results import Transcript
from vllm_aici.wire import AskEvent


def run_remotely(
    args: argparse.Namespace,
    display: Display,
    controller: Controller,
    arg: str,
    **options: Unpack[RunOptions],
) -> int:
    options.update(
        {
            "max_tokens": args.max_tokens,
            "temperature": args.temperature,
            "seed": args.seed,
            "model": args.model,
        }
    )
    display.request({"controller": controller, "controller_arg": arg, **options})
    transcript = Transcript()
    with Client(args.url) as client, closing(client.stream(controller, arg, **options)) as events:
        for event in events:
            transcript.add(event)
            display.event(event)
            if isinstance(event, AskEvent):
                client.answer(event, display.ask(event.value))
    return display.finish(transcript.result())
