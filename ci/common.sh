# shellcheck shell=bash disable=SC2034
# Names and helpers that the scripts in this folder share. Source it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
cache=${VLLM_AICI_CACHE:-~/.cache/vllm-aici}
[[ $cache == /* ]] || cache=$PWD/$cache
venv=$cache/venv
vllm_version=0.36.0
torch_cpu_index=https://download.pytorch.org/whl/cpu
model=HuggingFaceTB/SmolLM2-135M-Instruct
gguf=$cache/${model#*/}.gguf

export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1

say() { printf '==> %s\n' "$*" >&2; }

fetch_model() { "$venv/bin/python" "$root/ci/fetch_model.py" "$model"; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# Prints the script's opening comment.
usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; }

# logged LOG COMMAND...: runs COMMAND with its output in LOG. Shows its headings as they come, and
# its latest progress every ten seconds. If it fails, shows the end of LOG and exits.
logged() {
  local log=$1
  shift
  mkdir -p "$(dirname "$log")"
  "$@" 2>&1 </dev/null | tee "$log" | show_progress && return
  tail -n 40 "$log" >&2
  die "${1##*/} failed; all of its output is in $log"
}

show_progress() {
  local part line='' latest='' started=$SECONDS shown=$SECONDS
  # A status above 128 is the timeout, which may fall inside a line.
  while IFS= read -r -t 2 part && part+=$'\n' || (($? > 128)); do
    line+=$part
    if [[ $line == '==> '*$'\n' ]]; then
      printf '%s' "$line" >&2
      line='' latest='' shown=$SECONDS
    elif [[ $line == *$'\n' ]]; then
      # Installers warn of much that does not matter here, so only their progress is shown.
      [[ ! $line =~ ^\ *(Collecting|Downloading|Installing|Building|[0-9]+/[0-9]+\ ) ]] ||
        latest=${line%$'\n'}
      line=''
    fi
    if ((SECONDS >= shown + 10)); then
      shown=$SECONDS
      printf '    %3d s  %.100s\n' $((SECONDS - started)) "$latest" >&2
    fi
  done
}

has_cpu_wheel() { [[ -f $venv/.cpu-wheel-$vllm_version ]]; }

# Prints "cuda" or "cpu": the kind of vLLM that the venv holds, or is to hold.
device() {
  if [[ -n ${VLLM_AICI_DEVICE:-} ]]; then
    echo "$VLLM_AICI_DEVICE"
  elif [[ -f $venv/.built-$vllm_version ]] || has_cpu_wheel; then
    echo cpu
  elif [[ -f $venv/.wheel-$vllm_version || $(nvidia-smi -L 2>/dev/null) == GPU* ]]; then
    echo cuda
  else
    echo cpu
  fi
}

make_venv() {
  [[ -x $venv/bin/pip ]] && return
  local python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    die "Python 3.11 or later is needed; name it in PYTHON, as in PYTHON=python3.11"
  say "Creating $venv"
  "$python" -m venv "$venv" || die "cannot create a venv; on Debian and Ubuntu, install python3-venv"
}

# Makes the venv if it is missing, and keeps other scripts out of it until this one exits.
lock_venv() {
  mkdir -p "$cache"
  exec 9>"$cache/setup.lock"
  # macOS has no flock.
  ! command -v flock >/dev/null || flock -n 9 || { say "Waiting for another ci/setup to finish" && flock 9; }
  make_venv
}

# start_server LOG COMMAND...: serves the test model on a free loopback port with COMMAND, which
# is `aici` or stands for `vllm`. Returns once it answers, with $url and $server set.
# Call stop_server on exit.
start_server() {
  local log=$1 port started=$SECONDS shown=0 options
  shift
  port=$("$venv/bin/python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
  url=http://127.0.0.1:$port/v1/
  options=("$model" --plugin aici --enforce-eager --max-model-len 2048)
  if [[ $1 == aici ]]; then
    options=("$gguf" --served-model-name "$model")
    # Only Linux has the jail. The server listens on the loopback address alone.
    [[ $(uname -s) == Linux ]] || options+=(--aici-unsafe-no-sandbox)
  elif [[ $(device) == cpu ]]; then
    options+=(--dtype float32 --block-size 32 --kv-cache-memory-bytes 1500000000)
  else
    options+=(--gpu-memory-utilization 0.3)
  fi
  [[ $1 == aici ]] || options+=(--enable-auto-tool-choice)
  options+=(--tool-call-parser hermes)
  say "Starting ${1##*/} serve ${options[*]:0:3} (log: $log)"
  # vLLM's CPU wheel is meant to run on Intel's OpenMP, which it installs.
  if has_cpu_wheel && [[ -f $venv/lib/libiomp5.so ]]; then
    set -- env "LD_PRELOAD=$venv/lib/libiomp5.so${LD_PRELOAD:+:$LD_PRELOAD}" "$@"
  fi
  "$@" serve "${options[@]}" --host 127.0.0.1 --port "$port" >"$log" 2>&1 </dev/null &
  server=$!
  until is_healthy "$port"; do
    if ! kill -0 "$server" 2>/dev/null || ((SECONDS - started > 1200)); then
      tail -n 40 "$log" >&2
      die "the server did not start; all of its output is in $log"
    fi
    if ((SECONDS - started >= shown + 10)); then
      shown=$((SECONDS - started))
      printf '    %3d s  %.100s\n' "$shown" "$(sed -n 's/^.*INFO [^]]*\] //p' "$log" | tail -n 1)" >&2
    fi
    sleep 2
  done
  say "Serving at $url after $((SECONDS - started)) s"
}

is_healthy() {
  "$venv/bin/python" -IS - "$1" 2>/dev/null <<'PYTHON'
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=5)
connection.request("GET", "/health")
sys.exit(connection.getresponse().status != 200)
PYTHON
}

stop_server() {
  [[ -n ${server:-} ]] || return 0
  kill "$server" 2>/dev/null || true
  wait "$server" || true
  server=
}
