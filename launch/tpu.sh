#!/usr/bin/env bash
# Train on a Cloud TPU VM or pod. See docs/launch.md.
#
#   tpu.sh run NAME --zone=ZONE --accelerator-type=TYPE [CREATE_FLAGS...] -- --config=CONFIG --workdir=gs://... [...]
#   tpu.sh create NAME --zone=ZONE --accelerator-type=TYPE [CREATE_FLAGS...]
#   tpu.sh install|logs|stop|delete NAME --zone=ZONE
#
# `run` creates, installs, trains on every worker and follows the log, and does it all again after a preemption.
# It must stay alive for that, so run it under nohup on a machine that stays on, such as a small cloud VM.
#
#   --delete-at-end    however the run ends, save the workers' logs and delete the TPU
#   --on-workers=DIR   a folder that only the workers have, such as a mounted disk
#   --no-check         do not run `jbert train --check` first
#
# CREATE_FLAGS, such as --spot, are those of `gcloud compute tpus queued-resources create`.
# `run` sends the workers your WANDB_* and MLFLOW_* variables and HF_TOKEN, in a file that only you can read.
# Every command takes --project=PROJECT, --slices=N for several slices, and --dry-run to print what it would do.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

folder=jbert-launch # in each worker's home
worker=$folder/launch/tpu_worker.sh
max_restarts=10

tpus() { act gcloud compute tpus "$@" "${place[@]}" --quiet; }

# Without keep-alives, a connection to a preempted worker hangs.
on_workers() { tpus "$group" ssh "$name" "${everyone[@]}" --ssh-flag=-oServerAliveInterval=30 --command="$1"; }

# Waits half a minute the first time, and twice as long each time after, up to a quarter of an hour.
back_off() { sleep $(($1 > 5 ? 900 : 30 << ($1 - 1))); }

# Prints the request's state and who caused it. Unlike `describe`, `list` tells a missing request from a failed call.
state() {
  tpus queued-resources list --format='value(name.basename(),state.state,state.stateInitiator)' |
    awk -v name="$name" '$1 == name { state = $2 "/" $3 } END { print state ? state : "MISSING/" }'
}

request() {
  act gcloud ${track:+"$track"} compute tpus queued-resources create "$name" "${create_flags[@]}" "${place[@]}" --quiet
}

delete() { tpus queued-resources delete "$name" --force; }

# Returns when the TPU is ready. A preempted one cannot be started again, only replaced.
create() {
  local now shown=
  if $dry_run; then request && return; fi
  while :; do
    now=$(state) || return
    case $ours/$now in
      */ACTIVE/*) ours=true granted=true refusals=0 && return ;;
      true/MISSING/* | true/SUSPEND*/USER) say "$name was deleted, so the run ends here." && exit 1 ;;
      */SUSPENDED/* | */FAILED/*)
        if [[ $now == FAILED/* ]] && $ours && ! $granted; then
          # A first request may be a mistake, but its replacement has been granted before.
          say "The request failed. See why: $(quote gcloud compute tpus queued-resources describe "$name" "${place[@]}")"
          if $delete_at_end; then tpus queued-resources describe "$name" >&2 || true; fi
          finish 1 "No TPU was granted."
        fi
        say "$name is ${now%/*}. Replacing it."
        if [[ $now == SUSPENDED/* ]]; then granted=true; fi
        # The answer to a request may be lost, so the TPU counts as gone before it is asked to go.
        ours=false started=false restarts=0
        delete || return
        if [[ $now == FAILED/* ]] && $granted; then back_off $((++refusals)); fi
        ;;
      */MISSING/*) started=false asked=true && request && ours=true || return ;;
      *)
        [ "$now" = "$shown" ] || say "$name is ${now%/*}. Waiting."
        shown=$now
        sleep 30
        ;;
    esac
  done
}

# Packed once, so that a restart next week runs today's code.
pack() {
  COPYFILE_DISABLE=1 act tar -czf "$archive" --exclude=__pycache__ -C "$here/.." \
    pyproject.toml uv.lock README.md LICENSE jbert configs launch "$@"
}

# The check also names the extras that the run needs, and writes out a config that lies outside the checkout.
check_and_pack() {
  local extra from=$scratch flags=("${train[@]}" --check --elsewhere --topology="$type" --slices="$slices")
  check --elsewhere --topology="$type" --slices="$slices" --emit="$scratch"
  if [ -f "$scratch/extras.txt" ]; then
    while read -r extra; do [ "$extra" = gcs ] || extras+=" --extra $extra"; done <"$scratch/extras.txt"
  elif [[ ${train[*]} == *tfds:* ]]; then
    extras=" --extra tfds"
  fi
  if config_is_in_checkout; then pack && return; fi
  ! $dry_run || from=$PWD
  if ! $checks; then
    [ -f "$config" ] || refuse "There is no config $config. Pass a Python file, or the name of a shipped config."
    act cp "$config" "$from/launched.py"
  elif $dry_run; then
    quote "$python" -m jbert.train "${flags[@]}" ${check_flags[@]+"${check_flags[@]}"} --emit="$from"
  fi
  train+=(--config=launched.py)
  pack -C "$from" launched.py
}

# Any user can read a command line, so the values go into a file. Paths on this machine mean nothing to the workers.
write_variables() {
  local variable
  for variable in $(compgen -e); do
    case $variable in
      *_DIR | *_PATH | WANDB_SERVICE) ;;
      WANDB_* | MLFLOW_* | HF_TOKEN) variables+=("$variable") ;;
    esac
  done
  [ ${#variables[@]} -gt 0 ] || return 0
  say "The workers get these variables: ${variables[*]}"
  # shellcheck disable=SC2016  # the inner shell expands them
  act bash -c 'umask 077 && declare -p "$@" >"$0"' "$variables_file" "${variables[@]}"
}

send_variables() { [ ${#variables[@]} -eq 0 ] || tpus "$group" scp "$variables_file" "$name:" "${everyone[@]}"; }

install() {
  tpus "$group" scp "$archive" "$name:" "${everyone[@]}" &&
    on_workers "rm -rf $folder.env $folder/jbert $folder/configs && mkdir -p $folder && tar -xzf $folder.tgz -C $folder" &&
    on_workers "$worker install$extras"
}

start() { install && send_variables && on_workers "$(quote "$worker" start "${train[@]}")"; }

logs() { on_workers "$worker logs"; }

# Prints a word for each worker: new, running, stopped or its exit status; and from-STEP if the run resumed there.
statuses() {
  on_workers "if [ -x $worker ]; then $worker status; else echo new; fi" |
    grep -Ex 'new|running|stopped|[0-9]+|from-[0-9,]+' | tr '\n' ' '
}

save_logs() {
  local try log
  log=$name-$(date -u +%Y%m%dT%H%M%SZ).log
  for try in 1 2 3; do
    if on_workers "if [ -x $worker ]; then $worker history; fi" >"$log"; then break; fi
    back_off $try
  done
  say "The workers' logs are in $log."
  if gcloud storage cp "$log" "${workdir%/}/.logs/$log" --quiet >&2; then say "A copy is in ${workdir%/}/.logs/."; fi
}

# A deletion that fails is tried again, for as long as some two hours.
delete_for_good() {
  local try
  for try in {1..12}; do
    if delete || [[ $(state 2>/dev/null) == MISSING/* ]]; then return; fi
    back_off "$try"
  done
  return 1
}

finish() {
  say "$2"
  if $delete_at_end; then
    if [[ $(state 2>/dev/null) != FAILED/* ]]; then save_logs || true; fi
    if delete_for_good; then say "$name is deleted." && exit "$1"; fi
  fi
  say "$name is billed until you run: $(quote "$0" delete "$name" "${place[@]}")"
  exit "$1"
}

# One more start that came to nothing. Those in a row are limited, so that a broken run does not keep a TPU for days.
count_restart() {
  [ $((++restarts)) -le $max_restarts ] || finish 1 "Giving up after $max_restarts restarts without progress."
  [ $restarts -eq 1 ] || back_off $((restarts - 1))
}

# A worker that is frozen or hangs would hold up the restart for ever, once another has ended.
end_stragglers() {
  local seen ended=' ([0-9]+|stopped|new) '
  seen=$(statuses) || return 0
  [[ $seen == *running* && " $seen" =~ $ended ]] || return 0
  say "Some workers have ended. Any that still runs in ten minutes is killed."
  on_workers "$worker force-end" || true
}

# Follows the log until every worker has ended, and asks for their statuses every two minutes.
follow() {
  local pauses=0
  logs & # so that a signal is answered at once
  follower=$!
  while kill -0 $follower 2>/dev/null; do
    sleep 1
    if [ $((++pauses % 120)) -eq 0 ]; then
      end_stragglers &
      wait $!
    fi
  done
  wait $follower
}

# One look at the TPU, and what follows from it. Fails if gcloud does, which a preemption can cause at any point.
attend() {
  local seen step=''
  create && seen=$(statuses) || return
  if [[ $seen =~ from-[0-9,]+\  ]]; then step=${BASH_REMATCH[0]} seen=${seen//"$step"/}; fi
  if [[ $seen == *running* ]]; then
    $started || say "$name is training already, so this follows that run. To change its flags or code, stop it first."
  else
    if $started; then
      case " $seen " in
        *" stopped "*) finish 75 "The run was stopped." ;;
        *" 2 "*) finish 2 "The run was refused, for the reason above." ;;
        *" 1 "*) finish 1 "The run failed, for the reason above." ;;
        *[!0\ ]*) say "The workers ended with: $seen" ;;
        *) finish 0 "The run is done." ;;
      esac
      if [[ -n $step && $step != "$last_step" ]]; then restarts=0 last_step=$step; fi
      count_restart
    elif $has_tried; then
      count_restart
    fi
    has_tried=true
    start || return
  fi
  started=true patient=true has_tried=false lapses=0
  follow
}

leave() {
  if [ -n "$follower" ]; then pkill -P "$follower" || true; fi
  exit 130
}

run() {
  check_and_pack
  write_variables
  if $dry_run; then
    create && start && logs
    if $delete_at_end; then on_workers "$worker history" && delete; fi
    return
  fi
  say "Only this script restarts the run$(! $delete_at_end || echo ' and deletes the TPU'). If this machine may sleep," \
    "run it on one that does not, such as a small cloud VM; see docs/launch.md."
  trap 'say "Training goes on, and $name is billed. The same command rejoins it."; leave' INT TERM
  while :; do
    attend && continue
    # Before the first start, a failure is more likely a mistake than bad luck, unless the TPU has just been taken.
    if ! $patient && [[ $(state 2>/dev/null) != SUSPEND* ]] && { $ours || ! $granted; }; then
      $asked || delete_at_end=false # it was there before, and may be training
      if ! $ours && ! { $delete_at_end && [[ $(state 2>/dev/null) == [!M]* ]]; }; then
        refuse "gcloud could not provide $name. Correct what it reports above, and run this again."
      fi
      finish 1 "Setting up the workers failed, for the reason above."
    fi
    say "Lost touch with $name. Trying again."
    back_off $((++lapses))
  done
}

default_runtime() {
  case $1 in
    v[234]-*) echo tpu-ubuntu2204-base ;;
    v5litepod-*) echo v2-alpha-tpuv5-lite ;;
    v5p-*) echo v2-alpha-tpuv5 ;;
    v6e-*) echo v2-alpha-tpuv6e ;;
    tpu7x-*) echo v2-alpha-tpu7-ubuntu2404 ;;
    *) refuse "No runtime is known for $1. Use v4-N, v5litepod-N, v5p-N, v6e-N or tpu7x-N, or add --runtime-version." ;;
  esac
}

read_arguments "$@"
action=${options[0]-} name=${options[1]-} zone='' type='' runtime='' slices=1 delete_at_end=false
case $action in
  run | create | install | logs | stop | delete) need_name "$name" ;;
  *) refuse "Begin with run, create, install, logs, stop or delete, and the TPU's name. See $0 --help." ;;
esac
place=() create_flags=() variables=() track=''
for option in "${options[@]:2}"; do
  case $option in
    --zone=*) zone=${option#*=} place+=("$option") ;;
    --project=*) place+=("$option") ;;
    --accelerator-type=*) type=${option#*=} create_flags+=("$option") ;;
    --slices=* | --node-count=*) slices=${option#*=} ;;
    --delete-at-end) delete_at_end=true ;;
    --runtime-version=*) runtime=${option#*=} ;;
    --provisioning-model=* | --max-run-duration=*) track=alpha create_flags+=("$option") ;; # flex-start's flags
    --*) create_flags+=("$option") ;;
    *) refuse "'$option' is not a flag. Write each as --flag=value." ;;
  esac
done
[ -n "$zone" ] || refuse "The zone is missing. Add one, as in --zone=us-east5-b."
[[ $slices =~ ^[1-9][0-9]{0,3}$ ]] || refuse "--slices=$slices is not a count. Give a whole number above 0."
[ "$action" = run ] || ! $delete_at_end || refuse "Only run takes --delete-at-end."
group=tpu-vm everyone=(--worker=all) nodes=(--node-id="$name")
if [ "$slices" -gt 1 ]; then
  group=queued-resources everyone+=(--node=all) nodes=(--node-count="$slices" --node-prefix="$name")
fi
if [ "$action" = run ] || [ "$action" = create ]; then
  [ -n "$type" ] || refuse "The kind of TPU is missing. Add one, as in --accelerator-type=v6e-16."
  [ -n "$runtime" ] || runtime=$(default_runtime "$type")
  create_flags=("${nodes[@]}" "${create_flags[@]}" --runtime-version="$runtime")
elif [ ${#create_flags[@]} -gt 0 ]; then
  refuse "$action does not take ${create_flags[0]%%=*}. Give it only --zone, --project, --slices and --dry-run."
fi
if [ "$action" = run ]; then
  need_config
  [[ $workdir == gs://?* ]] || refuse "A preempted TPU loses its disk. Keep the run in --workdir=gs://BUCKET/FOLDER."
fi
need_tool gcloud

ours=false    # this TPU was requested or seen ready, so if it vanishes then someone deleted it
started=false # the workers' statuses are those of this run
patient=false # training has begun once, so a failure of gcloud will pass
granted=false # a request of this kind has been granted, so one that fails lacks only capacity
asked=false   # this script has requested the TPU
has_tried=false # a start has failed since the last that worked
restarts=0 refusals=0 lapses=0 last_step='' extras='' follower=''
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
archive=$scratch/$folder.tgz variables_file=$scratch/$folder.env
! $dry_run || archive=./$folder.tgz variables_file=./$folder.env
case $action in
  install)
    $dry_run || [[ $(statuses) != *running* ]] || refuse "$name is training on the code it has. Stop it first."
    pack
    install
    ;;
  stop) on_workers "$worker stop" ;;
  *) "$action" ;;
esac
