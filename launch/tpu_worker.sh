#!/usr/bin/env bash
# The part of tpu.sh that runs on each worker. Training outlives the SSH connection that starts it.
set -euo pipefail
cd "$(dirname "$0")/.."

# A run holds this lock. Unlike a process id, a lock cannot go stale when the worker reboots.
running() { ! flock --shared --nonblock lock true; }
await_end() { flock --shared lock true; }

# Allows the time that a save may take, and then kills a trainer that is frozen or hangs.
force_end() {
  flock --shared --timeout "${JBERT_SECONDS_TO_END:-600}" lock true || kill -KILL "$(cat pid)" || true
  await_end
}

case $1 in
  install)
    [ -x uv/bin/uv ] || python3 -m pip install --quiet --target uv uv
    shift
    uv/bin/uv sync --quiet --no-dev --python 3.12 --extra tpu --extra gcs "$@"
    ;;
  start)
    shift
    if running; then exit; fi # gcloud repeats a command whose connection drops
    # shellcheck source=/dev/null  # tpu.sh sends it
    [ ! -f ../jbert-launch.env ] || source ../jbert-launch.env
    exec 9>lock
    flock 9
    rm -f status stopped
    [ ! -f train.log ] || cat train.log >>earlier.log
    (
      trap '' HUP
      .venv/bin/python -m jbert.train "$@" 9>&- &
      echo $! >pid
      wait $! && echo 0 >status || echo $? >status
    ) >train.log 2>&1 </dev/null &
    ;;
  logs)
    await_end &
    tail --lines=100 --follow --sleep-interval=0.1 --pid=$! train.log
    ;;
  history)
    for log in earlier.log train.log; do
      [ ! -f $log ] || awk -v host="$(hostname)" '{ print host ": " $0; fflush() }' $log
    done
    ;;
  status)
    # Only the first host's log says where the run resumed.
    sed -n 's/^workdir .*resuming from step \([0-9,]*\))$/from-\1/p' train.log 2>/dev/null || true
    if running; then
      echo running
    elif [ -f stopped ]; then
      echo stopped
    else
      cat status 2>/dev/null || echo new
    fi
    ;;
  stop)
    touch stopped
    if running; then kill "$(cat pid)" || true; fi # another worker's signal may end it first
    force_end
    ;;
  force-end) force_end ;;
esac
