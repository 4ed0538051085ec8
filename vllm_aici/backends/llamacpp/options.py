"""How llama.cpp is set up."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta


class LlamaOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Each field is a flag of `aici serve`."""

    n_gpu_layers: Annotated[
        int, Meta(ge=-1, lt=1 << 16, description="Layers to keep on the GPU; -1 is all of them.")
    ] = -1
    ctx_size: Annotated[
        int, Meta(ge=8, le=1 << 24, description="Tokens in the cache, which all sequences share.")
    ] = 8192
    parallel: Annotated[
        int, Meta(ge=1, le=256, description="Sequences in the cache at once; others wait.")
    ] = 32
    threads: Annotated[
        int, Meta(ge=0, le=512, description="CPU threads; 0 chooses by the number of CPUs.")
    ] = 0
    prefill_chunk: Annotated[
        int, Meta(ge=1, le=1 << 14, description="Prompt tokens in a step, beside the decoding.")
    ] = 256
    served_model_name: Annotated[
        str, Meta(description="The name of the model in requests; by default that of the file.")
    ] = ""
    tool_call_parser: Annotated[
        str, Meta(description="vLLM's name for the format of calls; by default the template's.")
    ] = ""

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "LlamaOptions":
        try:
            return msgspec.convert(options, cls)
        except msgspec.ValidationError as error:
            raise ValueError(f"invalid llama.cpp option: {error}") from None
