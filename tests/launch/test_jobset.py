import json
import re
import subprocess
import sys

import pytest
import yaml

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins need a recent bash")

BASE = ("bert", "--image=example.test/jbert:1")
FLAGS = ("--config=large", "--workdir=gs://bucket/run")


def create(world, *options, flags=FLAGS):
    assert world.run("jobset.sh", *BASE, *options, "--", *flags).returncode == 0
    jobset = yaml.safe_load((world.folder / "manifest.yaml").read_text())
    job = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]
    return jobset, job, job["template"]["spec"]


def run_pod(world, pod, index, plan):
    """Start the container as a kubelet does, with $(NAME) expanded and $$ reduced."""
    [container] = pod["containers"]
    fields = {"metadata.annotations['batch.kubernetes.io/job-completion-index']": str(index)}
    env = {entry["name"]: fields[entry["valueFrom"]["fieldRef"]["fieldPath"]] for entry in container["env"]}
    python, *arguments = (
        re.sub(r"\$\$|\$\(([^)]*)\)", lambda match: "$" if match[0] == "$$" else env.get(match[1], match[0]), word)
        for word in container["command"] + container["args"]
    )
    assert python == "python"
    env = world.env | {"HOST": str(index), "PLAN": plan}
    return subprocess.run([env["PYTHON"], *arguments], env=env, capture_output=True).returncode


def restarts(jobset, job, status, conditions):
    """Whether a failed pod restarts the JobSet. In both policies, the first rule that matches wins."""
    assert job["backoffLimit"] == 0
    reason = "BackoffLimitExceeded"
    for rule in job["podFailurePolicy"]["rules"]:
        wanted = {condition["type"] for condition in rule.get("onPodConditions", [])}
        if wanted & conditions or status in rule.get("onExitCodes", {}).get("values", []):
            reason = {"FailJob": "PodFailurePolicy", "Count": reason}[rule["action"]]
            break
    policy = jobset["spec"]["failurePolicy"]
    action = next(
        (rule["action"] for rule in policy["rules"] if reason in rule["onJobFailureReasons"]), "RestartJobSet"
    )
    return action == "RestartJobSet" and policy["maxRestarts"] > 0


def test_gpu_pods_get_their_flags_untouched_and_the_name_of_the_first_pod(world):
    jobset, job, pod = create(world, "--gpus=8", "--hosts=2", flags=(*FLAGS, *world.awkward))
    assert (job["completionMode"], job["completions"], job["parallelism"]) == ("Indexed", 2, 2)
    assert pod["containers"][0]["resources"] == {"limits": {"nvidia.com/gpu": 8}}
    name = jobset["metadata"]["name"]
    coordinator = f"--coordinator={name}-{jobset['spec']['replicatedJobs'][0]['name']}-0-0.{name}:8476"
    for index in (0, 1):
        assert run_pod(world, pod, index, "0") == 0
        meeting = (coordinator, "--hosts=2", f"--host-index={index}")
        assert world.attempts(index) == [[*world.prefix[:2], *meeting, *world.prefix[2:], *FLAGS, *world.awkward]]


def test_only_a_bug_or_a_mistake_ends_the_jobset(world):
    jobset, job, pod = create(world, "--gpus=1")
    verdicts = {status: restarts(jobset, job, status, set()) for status in (1, 2, 75, 134, 137)}
    assert verdicts == {1: False, 2: False, 75: True, 134: True, 137: True}
    assert restarts(jobset, job, 1, {"DisruptionTarget"})
    assert pod["restartPolicy"] == "Never"
    assert pod["terminationGracePeriodSeconds"] == 300  # after which a frozen pod is killed, with 137


def test_gpu_pods_get_rdma_devices_or_a_warning(world):
    def plan(*options):
        return world.run("jobset.sh", *BASE, "--gpus=8", "--hosts=2", "--dry-run", *options, "--", *FLAGS)

    assert "TCP" in plan().stderr
    assert plan("--rdma=rdma/ib:4").stderr == plan("--networks=rdma-0").stderr == ""
    (container,) = create(world, "--gpus=8", "--hosts=2", "--rdma=rdma/ib:4")[2]["containers"]
    assert container["resources"] == {"limits": {"nvidia.com/gpu": 8, "rdma/ib": 4}}
    assert container["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    _, job, _ = create(world, "--gpus=8", "--hosts=2", "--networks=rdma-0,rdma-1")
    interfaces = json.loads(job["template"]["metadata"]["annotations"]["networking.gke.io/interfaces"])
    joined = {interface["interfaceName"]: interface["network"] for interface in interfaces}
    assert joined == {"eth0": "default", "eth1": "rdma-0", "eth2": "rdma-1"}


def test_a_secret_gives_the_pods_their_variables(world):
    (container,) = create(world, "--gpus=1", "--secret=tracker")[2]["containers"]
    assert container["envFrom"] == [{"secretRef": {"name": "tracker"}}]


@pytest.mark.parametrize(("topology", "hosts", "chips"), [("4x4", 4, 4), ("2x2x4", 4, 4), ("2x4", 1, 8), ("1x1", 1, 1)])
def test_tpu_pods_share_out_the_slice_and_find_each_other(world, topology, hosts, chips):
    _, job, pod = create(world, f"--tpu=tpu-v6e-slice:{topology}", f"--hosts={hosts}")
    assert pod["nodeSelector"] == {
        "cloud.google.com/gke-tpu-accelerator": "tpu-v6e-slice",
        "cloud.google.com/gke-tpu-topology": topology,
    }
    assert (job["parallelism"], pod["containers"][0]["resources"]) == (hosts, {"limits": {"google.com/tpu": chips}})
    run_pod(world, pod, 0, "0")
    assert world.attempts() == [[*world.prefix, *FLAGS]]


def test_a_claim_is_mounted_and_no_value_can_add_to_the_manifest(world):
    odd = 'no"\nhostNetwork: true'
    options = ("--gpus=1", f"--claim={odd}", f"--service-account={odd}", f"--image={odd}")
    _, _, pod = create(world, *options, flags=("--config=large", "--workdir=/mnt/run"))
    assert {"name": "claim", "persistentVolumeClaim": {"claimName": odd}} in pod["volumes"]
    assert {"name": "claim", "mountPath": "/mnt"} in pod["containers"][0]["volumeMounts"]
    assert pod["serviceAccountName"] == pod["containers"][0]["image"] == odd


def test_the_dry_run_prints_the_manifest_and_creates_nothing(world):
    plan = world.run("jobset.sh", *BASE, "--gpus=8", "--dry-run", "--", *FLAGS).stdout
    assert not list(world.folder.iterdir())
    assert yaml.safe_load(plan) == create(world, "--gpus=8")[0]


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (("--gpus=8", "--", *FLAGS), "cannot be the NAME"),
        (("bert", "--gpus=8", "--", *FLAGS), "--image=IMAGE"),
        ((*BASE, "--", *FLAGS), "either --gpus"),
        ((*BASE, "--gpus=8", "--tpu=tpu-v6e-slice:2x2", "--", *FLAGS), "either --gpus"),
        ((*BASE, "--gpus=8", "--rdma=8", "--", *FLAGS), "--rdma=rdma/ib:8"),
        ((*BASE, "--gpus=8", "--networks=a b", "--", *FLAGS), "--networks=rdma-0,rdma-1"),
        ((*BASE, "--gpu=8", "--", *FLAGS), "--help"),
        ((*BASE, "--gpus=many", "--", *FLAGS), "whole number"),
        ((*BASE, "--gpus=8", "--hosts=0", "--", *FLAGS), "whole number"),
        ((*BASE, "--tpu=v6e-16", "--", *FLAGS), "tpu-v6e-slice:4x4"),
        ((*BASE, "--tpu=tpu-v6e-slice:4x8", "--", *FLAGS), "--hosts=8"),
        ((*BASE, "--tpu=tpu-v9-slice:2x2", "--", *FLAGS), "no TPU type"),
        ((*BASE, "--gpus=8", "--", *FLAGS, "--config=/elsewhere/mine.py"), "only the configs in configs/"),
        ((*BASE, "--gpus=8", "--", "--config=large", "--workdir=/mnt/run"), "--claim"),
    ],
)
def test_a_mistake_is_refused(world, arguments, fix):
    assert fix in world.refusal("jobset.sh", *arguments)
