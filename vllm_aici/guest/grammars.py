"""The bundled grammars, under the name that controllers import."""

from vllm_aici.generation.grammars import NAMES, XML_ELEMENTS, Bundled, bundled

__all__ = ["NAMES", "XML_ELEMENTS", "Bundled", "bundled"]
