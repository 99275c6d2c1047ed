#!/usr/bin/env bash
# Train on Kubernetes, as a JobSet in kubectl's current context and namespace. See docs/launch.md.
#
#   jobset.sh NAME --image=IMAGE (--gpus=N | --tpu=TYPE:TOPOLOGY) [OPTIONS...] -- --config=CONFIG --workdir=DIR [...]
#
#   --gpus=N                 GPUs on each host
#   --tpu=TYPE:TOPOLOGY      a GKE TPU slice, such as tpu-v6e-slice:4x4
#   --hosts=N                the number of pods; default: 1
#   --rdma=RESOURCE:N        RDMA devices for each pod, by their device plugin's name, such as rdma/ib:8
#   --networks=NAME,...      on GKE instead, the RDMA networks that each pod joins
#   --secret=NAME            a secret whose keys become the pods' variables, such as WANDB_API_KEY
#   --claim=NAME             a persistent volume claim to mount at /mnt
#   --service-account=NAME   whom the pods act as
#   --on-workers=DIR         a folder that only the pods have, such as one in the image
#   --no-check               do not run `jbert train --check` first
#   --dry-run                print the manifest, and create nothing
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

# Prints a YAML string.
string() {
  local text=$1 i character
  printf '"'
  for ((i = 0; i < ${#text}; i++)); do
    character=${text:i:1}
    case $character in
      \" | \\) printf '\\%s' "$character" ;;
      [[:cntrl:]]) printf '\\u%04x' "'$character" ;;
      *) printf %s "$character" ;;
    esac
  done
  printf '"'
}

need_count() { [[ $2 =~ ^[1-9][0-9]{0,5}$ ]] || refuse "$1=$2 is not a count. Give a whole number above 0."; }

read_arguments "$@"
name=${options[0]-} image='' gpus='' tpu='' hosts=1 claim='' account=default rdma='' networks='' secret=''
need_name "$name"
for option in "${options[@]:1}"; do
  case $option in
    --image=*) image=${option#*=} ;;
    --gpus=*) gpus=${option#*=} ;;
    --tpu=*) tpu=${option#*=} ;;
    --hosts=*) hosts=${option#*=} ;;
    --rdma=*) rdma=${option#*=} ;;
    --networks=*) networks=${option#*=} ;;
    --secret=*) secret=${option#*=} ;;
    --claim=*) claim=${option#*=} ;;
    --service-account=*) account=${option#*=} ;;
    *) refuse "'$option' is not an option. Write each as --option=value; $0 --help lists them." ;;
  esac
done
[ -n "$image" ] || refuse "The image is missing. Build launch/Dockerfile, push it, and add --image=IMAGE."
need_count --hosts "$hosts"
need_config
[[ $workdir == gs://?* || (-n $claim && $workdir == /mnt/?*) ]] ||
  refuse "A pod's disk does not outlive it. Use --workdir=gs://BUCKET/FOLDER, or --claim with --workdir=/mnt/FOLDER."

annotations='' selector='' arguments=''
if [[ -n $gpus && -z $tpu ]]; then
  need_count --gpus "$gpus"
  resource=nvidia.com/gpu devices=$gpus kind=devices-$((gpus * hosts))
  [ "$hosts" -eq 1 ] ||
    arguments="\"--coordinator=$name-host-0-0.$name:8476\", \"--hosts=$hosts\", \"--host-index=\$(HOST_INDEX)\", "
elif [[ -n $tpu && -z $gpus ]]; then
  [[ $tpu =~ ^[a-z0-9-]+:[1-9][0-9]*(x[1-9][0-9]*){1,2}$ ]] ||
    refuse "--tpu=$tpu is not a type and a topology. Write it like --tpu=tpu-v6e-slice:4x4."
  topology=${tpu#*:}
  chips=$((${topology//x/*}))
  resource=google.com/tpu devices=$((chips / hosts))
  [[ $((chips % hosts)) -eq 0 && ($devices -eq 4 || ($hosts -eq 1 && $devices -le 8)) ]] ||
    refuse "A $topology slice does not have $hosts host(s). At four chips to a host, use --hosts=$(((chips + 3) / 4))."
  case ${tpu%:*} in
    tpu-v3-*) kind=v3-$((2 * chips)) ;;
    tpu-v4-podslice) kind=v4-$((2 * chips)) ;;
    tpu-v5p-slice) kind=v5p-$((2 * chips)) ;;
    tpu-v5-lite-podslice | tpu-v5-lite-device) kind=v5litepod-$chips ;;
    tpu-v6e-slice) kind=v6e-$chips ;;
    tpu7x) kind=tpu7x-$((2 * chips)) ;;
    *) ! $checks || refuse "GKE has no TPU type ${tpu%:*} that is known here. Write it like --tpu=tpu-v6e-slice:4x4." ;;
  esac
  # A slice is a node pool, and all the pods must land in the same one.
  annotations='alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool'
  selector="cloud.google.com/gke-tpu-accelerator: \"${tpu%:*}\", cloud.google.com/gke-tpu-topology: \"$topology\""
else
  refuse "The pods need one kind of accelerator. Give either --gpus=N or --tpu=TYPE:TOPOLOGY."
fi

limits="$resource: $devices" pod_annotations='' capabilities='' secrets=''
if [ -n "$rdma" ]; then
  [[ $rdma =~ ^[a-z0-9.-]+/[A-Za-z0-9_.-]+:[1-9][0-9]*$ ]] ||
    refuse "--rdma=$rdma is not a resource and a count. Write it like --rdma=rdma/ib:8; kubectl describe node lists them."
  limits+=", ${rdma%:*}: ${rdma##*:}"
fi
if [ -n "$networks" ]; then
  [[ $networks =~ ^[a-z0-9-]+(,[a-z0-9-]+)*$ ]] ||
    refuse "--networks=$networks is not a list of names. Write it like --networks=rdma-0,rdma-1."
  interfaces='{"interfaceName": "eth0", "network": "default"}' number=0
  for network in ${networks//,/ }; do
    interfaces+=", {\"interfaceName\": \"eth$((++number))\", \"network\": \"$network\"}"
  done
  pod_annotations="networking.gke.io/default-interface: eth0, networking.gke.io/interfaces: $(string "[$interfaces]")"
fi
[ -z "$rdma$networks" ] || capabilities=IPC_LOCK # RDMA pins the memory that it sends
[ -z "$secret" ] || secrets="{secretRef: {name: $(string "$secret")}}"

need_tool kubectl
[ -z "$claim" ] || check_flags+=(--on-workers=/mnt)
if $checks && ! config_is_in_checkout; then
  refuse "The image has only the configs in configs/, and $config is not one. Put it there and build again; if the" \
    "pods do have it, add --no-check."
fi
check --elsewhere --topology="${kind-}"
if [[ -n $gpus && $hosts -gt 1 && -z $rdma$networks ]]; then
  say "The pods get no RDMA device, so NCCL will use TCP between them. If the nodes have any, add --rdma or --networks."
fi

# Kubernetes expands $(NAME) in arguments, and reads $$ as one dollar sign.
dollars=\$\$
for flag in "${train[@]}"; do arguments+="$(string "${flag//\$/$dollars}"), "; done

mount=
[ -z "$claim" ] || mount=', {name: claim, mountPath: /mnt}'

manifest() {
  cat <<YAML
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: "$name"
  annotations: {$annotations}
spec:
  network: {enableDNSHostnames: true, publishNotReadyAddresses: true}
  failurePolicy:
    maxRestarts: 100
    restartStrategy: BlockingRecreate  # the old pods finish saving before the new ones start
    rules:
      - {name: hopeless, action: FailJobSet, onJobFailureReasons: [PodFailurePolicy]}
  replicatedJobs:
    - name: host
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          completions: $hosts
          parallelism: $hosts
          backoffLimit: 0  # a host cannot rejoin, so they all restart together
          podFailurePolicy:
            rules:
              - {action: Count, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
              - {action: FailJob, onExitCodes: {containerName: jbert, operator: In, values: [1, 2]}}
          template:
            metadata:
              annotations: {$pod_annotations}
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 300
              serviceAccountName: $(string "$account")
              nodeSelector: {$selector}
              tolerations: [{key: $resource, operator: Exists, effect: NoSchedule}]
              containers:
                - name: jbert
                  image: $(string "$image")
                  command: [python, -m, jbert.train]
                  args: [${arguments%, }]
                  env:
                    - name: HOST_INDEX
                      valueFrom:
                        fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
                  envFrom: [$secrets]
                  resources: {limits: {$limits}}
                  securityContext: {capabilities: {add: [$capabilities]}}
                  volumeMounts: [{name: shm, mountPath: /dev/shm}$mount]
              volumes:
                - {name: shm, emptyDir: {medium: Memory}}  # NCCL needs more than a container's 64 MB
YAML
  [ -z "$claim" ] || echo "                - {name: claim, persistentVolumeClaim: {claimName: $(string "$claim")}}"
}

if $dry_run; then
  echo "# kubectl create --filename=-"
  manifest
else
  manifest | kubectl create --filename=-
  echo "Follow it:      kubectl logs --follow --max-log-requests=$hosts -l jobset.sigs.k8s.io/jobset-name=$name"
  echo "Save and stop:  kubectl delete jobset $name"
fi
