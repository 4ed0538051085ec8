"""DeclCtrl: controllers written as a JSON list of steps."""

from vllm_aici.runtimes.declctrl.interpreter import preload, run

__all__ = ["preload", "run"]
