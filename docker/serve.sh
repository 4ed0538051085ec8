#!/bin/sh
# The images' entry point: `vllm serve` with the plugin, and the image's own SERVE_FLAGS.
# vLLM wants the model as its first argument, and lets a later flag overrule an earlier one.
# shellcheck disable=SC2086
case ${1:--} in
  -*) exec vllm serve --plugin=aici ${SERVE_FLAGS:-} "$@" ;;
  *) model=$1 && shift && exec vllm serve "$model" --plugin=aici ${SERVE_FLAGS:-} "$@" ;;
esac
