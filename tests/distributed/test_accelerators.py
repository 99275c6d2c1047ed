"""What differs on TPUs and GPUs, against stand-ins for the devices and the cloud's metadata server."""

import http.server
import importlib.util
import threading
import tomllib
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from jbert.config import MeshConfig
from jbert.distributed import hardware, hosts, memory
from jbert.distributed.control import Place
from jbert.distributed.mesh import choose_mesh
from jbert.distributed.topologies import find_topology, named_devices
from jbert.errors import ServiceError, message_and_status
from jbert.runs import summary
from jbert.runs.devices import keep_compiled_steps
from tests.support.helpers import jbert, python, refusal
from tests.support.processes import free_port

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("device_kind", ["TPU v4", "TPU v5", "TPU v6 lite", "TPU7x"])
def test_only_v5e_fuses_its_collectives(device_kind):
    fused = {name for name in hardware.compiler_options("TPU v5 lite") if "fusion" in name or "overlap" in name}
    assert len(fused) == 4
    assert hardware.chip_of(device_kind)
    assert fused.isdisjoint(hardware.compiler_options(device_kind))


def test_each_core_of_tpu7x_is_a_device():
    assert (len(named_devices("tpu7x-16", 2)), len(named_devices("v5p-16", 2))) == (32, 16)
    flags = ["--config=large", "--config.data.train=gs://bucket/store", "--workdir=gs://bucket/run", "--offline"]
    flags += ["--check", "--topology=tpu7x-16", "--config.train.batch_size=24"]
    assert "does not divide over 16" in refusal("train", *flags)


@pytest.mark.parametrize(
    ("name", "asked"), [("tpu7x-16", ("tpu7x:2x2x2", None)), ("v5p-16", ("v5p:2x2x2", "megacore"))]
)
def test_the_tpu_compiler_is_asked_for_chips_and_not_for_cores(monkeypatch, name, asked):
    def describe(shape, platform, **options):
        return SimpleNamespace(devices=[(shape, options.get("chip_config_name"))])

    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("jax.experimental.topologies.get_topology_desc", describe)
    assert find_topology(name, 1).devices == [asked]


@pytest.mark.parametrize(("platform", "expected"), [("tpu", 9), ("gpu", 4)])
def test_a_tpu_s_peak_memory_includes_the_step_s_scratch(monkeypatch, platform, expected):
    stats = [{"peak_bytes_in_use": 4, "peak_bytes_reserved": 1}, {"peak_bytes_in_use": 2, "peak_bytes_reserved": 7}]
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(memory_stats=entry.copy) for entry in stats])
    assert memory.peak_bytes() == expected


@pytest.mark.parametrize(("processes", "expected"), [(2, MeshConfig(2, 8, 1)), (16, MeshConfig(1, 16, 1))])
def test_weights_are_split_within_a_node_or_as_far_as_nvlink_reaches(processes, expected):
    devices = [SimpleNamespace(platform="gpu", slice_index=0, process_index=n * processes // 16) for n in range(16)]
    assert choose_mesh(devices, parameters=10**12, heads=16, rows=256, capacity=2**30) == expected


PLANNED_MESH = """
from jbert.distributed import mesh, topologies
devices = topologies.find_topology("h100-16", 1).devices
planned = mesh.make_mesh(mesh.choose_mesh(devices, 10**12, 16, 256, 2**30), devices)
print(mesh.describe_mesh(planned), [{device.process_index for device in row.flat} for row in planned.devices])
"""


@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the cuda extra")
def test_a_plan_for_two_gpu_nodes_has_the_mesh_of_a_real_run():
    outcome = python(PLANNED_MESH)
    assert "(data 2 x fsdp 8 x tensor 1), 2 hosts, 2 slices [{0}, {1}]" in outcome.stdout, outcome.stderr


@pytest.mark.parametrize(
    ("users_cache", "in_bucket", "has_xla_caches"),
    [(None, True, False), ("gs://bucket/cache", False, False), ("/cache", True, True), (None, False, True)],
)
def test_xla_keeps_no_cache_in_a_bucket(monkeypatch, users_cache, in_bucket, has_xla_caches):
    from etils import epath

    before = {name: jax.config.values[name] for name in jax.config.values if "cache" in name}
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("jax.experimental.compilation_cache.compilation_cache.reset_cache", lambda: None)
    try:
        jax.config.update("jax_compilation_cache_dir", users_cache)
        keep_compiled_steps(epath.Path("gs://bucket/run" if in_bucket else "/run"))
        assert ("autotune" in jax.config.values["jax_persistent_cache_enable_xla_caches"]) == has_xla_caches
    finally:
        for name in ("jax_compilation_cache_dir", "jax_persistent_cache_enable_xla_caches"):
            jax.config.update(name, before[name])


def test_the_lock_has_a_cublas_that_is_safe_on_a_b200():
    packages = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    versions = [package["version"].split(".") for package in packages if package["name"] == "nvidia-cublas"]
    assert min(tuple(map(int, version)) for version in versions) >= (13, 2)


@pytest.fixture
def tpu_metadata(monkeypatch):
    """A TPU VM's metadata server on loopback. An attribute that a test sets to a number answers with that status."""
    attributes = {"agent-worker-number": "1", "worker-network-endpoints": "127.0.0.7,127.0.0.8", "tpu-env": ""}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            value = attributes[self.path.rpartition("/")[2]]
            self.send_response(value if isinstance(value, int) else 200)
            self.end_headers()
            self.wfile.write(str(value).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("GCE_METADATA_IP", f"127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
        monkeypatch.setattr("jax._src.clusters.cloud_tpu_cluster.running_in_cloud_tpu_vm", True)
        monkeypatch.setattr("time.sleep", lambda _: None)
        yield attributes
        server.shutdown()


@pytest.mark.parametrize("key", ["agent-worker-number", "worker-network-endpoints", "tpu-env"])
def test_a_metadata_server_that_fails_for_a_moment_ends_the_command_with_75(tpu_metadata, small_flags, key):
    value, tpu_metadata[key] = tpu_metadata[key], 503
    outcome = jbert("train", *small_flags)
    assert (outcome.status, f"metadata server is not answering (status 503 for {key})" in outcome.err) == (75, True)
    tpu_metadata[key] = value
    assert hosts.detect_place(1) == Place("127.0.0.7:8482", 2, 1)


def test_a_metadata_server_that_is_down_ends_the_command_with_75(tpu_metadata, small_flags, monkeypatch):
    monkeypatch.setenv("GCE_METADATA_IP", f"127.0.0.1:{free_port()}")
    outcome = jbert("train", *small_flags)
    assert (outcome.status, "metadata server is not answering" in outcome.err) == (75, True)


def test_a_first_host_without_an_address_yet_is_worth_another_try(tpu_metadata):
    with pytest.raises(ServiceError, match="Host 0") as caught:
        hosts.detect_place(0)
    assert message_and_status(caught.value)[1] == 75


@pytest.mark.parametrize(
    ("variables", "libraries", "devices", "expected"),
    [
        ({}, ["libibverbs.so.1"], 2, "RDMA on 2 device(s), if"),
        ({}, ["libibverbs.so.1"], 0, "TCP, as this host shows no RDMA device"),
        ({}, [], 2, "TCP, as libibverbs is missing"),
        ({"NCCL_IB_DISABLE": "1"}, ["libibverbs.so.1"], 2, "TCP, as NCCL_IB_DISABLE"),
        ({"NCCL_NET": "Socket"}, ["libnccl-net.so"], 2, "TCP, as NCCL_NET=Socket"),
        ({"NCCL_NET": "gIB"}, [], 0, "gIB"),
        ({}, ["libnccl-net.so"], 0, "the plugin libnccl-net.so, if"),
        ({"NCCL_NET_PLUGIN": "ofi"}, [], 0, "the plugin ofi, if"),
        ({"NCCL_NET_PLUGIN": "none"}, ["libnccl-net.so"], 0, "TCP"),
    ],
)
def test_nccl_s_transport_is_read_from_the_host(monkeypatch, tmp_path, variables, libraries, devices, expected):
    def load(library):
        if library not in libraries:
            raise OSError(library)

    for number in range(devices):
        (tmp_path / f"uverbs{number}").touch()
    monkeypatch.setattr(hardware, "_RDMA_DEVICES", tmp_path)
    monkeypatch.setattr("ctypes.CDLL", load)
    monkeypatch.setattr("os.environ", variables)
    found = hardware.nccl_transport()
    assert found.description.startswith(expected)
    assert bool(found.fix) == expected.startswith("TCP")


@pytest.mark.slow
def test_the_summary_names_the_transport_between_gpu_nodes_and_warns_of_tcp(monkeypatch, small_flags, tmp_path):
    monkeypatch.setattr(summary, "platform_of", lambda _: "gpu")
    monkeypatch.setenv("NCCL_NET", "Socket")
    command = ["train", *small_flags, f"--workdir={tmp_path / 'run'}", "--config.train.steps=1"]
    assert "NCCL" not in jbert(*command).err
    monkeypatch.setattr(summary, "slice_count", lambda _: 2)
    said = jbert(*command).err
    assert "NCCL over TCP, as NCCL_NET=Socket" in said
    assert "Unset NCCL_NET." in said
