#!/usr/bin/env bash
# Train on this machine in a process that outlives the terminal, as on a TPU VM or a GPU server reached by SSH.
# A run that ends with status 75 is resumed, unless the printed `kill` stopped it.
set -euo pipefail

if [ $# -lt 2 ] || [[ $1 == -* ]]; then
  echo "usage: launch/background.sh LOG_FILE --config=CONFIG [other flags of jbert train]" >&2
  exit 2
fi
log=$1
shift

max_restarts=10

stop() {
  stopped=true
  # shellcheck disable=SC2046  # the trainer, or the pause before it
  kill $(jobs -p) 2>/dev/null || true
}

# Runs a command to its end, and passes a request to stop on to it.
attend() {
  "$@" &
  if $stopped; then stop; fi # the signal may have come just before the command began
  wait $! && status=0 || status=$?
  if $stopped; then wait || true; fi # the signal cuts the first wait short, while the trainer still saves
}

train_until_done() {
  local restarts=0
  stopped=false
  trap stop TERM
  until $stopped; do
    SECONDS=0
    attend "${PYTHON:-python}" -m jbert.train "$@"
    if $stopped || [ "$status" -ne 75 ]; then return; fi
    # An attempt that lasted an hour is no crash loop.
    [ $SECONDS -lt 3600 ] || restarts=0
    if [ $((++restarts)) -gt $max_restarts ]; then
      echo "Giving up after $max_restarts restarts."
      return
    fi
    echo "The run ended with status 75. Resuming it in 30 s."
    attend sleep 30
  done
}

mkdir -p "$(dirname "$log")"
"${PYTHON:-python}" -m jbert.train "$@" --check 2>&1 | tee -a "$log" >&2
trap '' HUP
train_until_done "$@" >>"$log" 2>&1 </dev/null &
printf 'Follow it:      tail -f %q\nSave and stop:  kill %d\n' "$log" $!
