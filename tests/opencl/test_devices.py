"""Choosing a device, among real and simulated ones."""

import math
from collections import namedtuple

import pyopencl as cl
import pytest

from leafsolve import DeviceError
from leafsolve.opencl import device_speed, devices

FakeDevice = namedtuple("FakeDevice", "name type host_unified_memory platform")
CPU = FakeDevice("cpu", cl.device_type.CPU, True, "first")
INTEGRATED = FakeDevice("integrated", cl.device_type.GPU, True, "second")
DISCRETE = FakeDevice("discrete", cl.device_type.GPU, False, "third")


def test_devices_are_chosen_by_index_and_by_name():
    device = devices.choose_device()
    assert devices.choose_device(devices.list_devices().index(device)) == device
    assert devices.find_device_error(devices.choose_device(device.name.strip()[:9].upper())) is None
    with pytest.raises(DeviceError, match="matches 'abacus'"):
        devices.choose_device("abacus")


def test_no_device_says_how_to_get_one(monkeypatch):
    monkeypatch.setattr(cl, "get_platforms", list)
    with pytest.raises(DeviceError, match=r"(?i)no working OpenCL device[\s\S]*(doctor --install|pocl)"):
        devices.choose_device()


def test_a_failing_platform_does_not_hide_the_others(monkeypatch):
    class FailingPlatform:
        def get_devices(self):
            raise cl.RuntimeError("clGetDeviceIDs failed: OUT_OF_HOST_MEMORY")

    expected, platforms = devices.list_devices(), cl.get_platforms()
    monkeypatch.setattr(cl, "get_platforms", lambda: [FailingPlatform(), *platforms])
    assert devices.list_devices() == expected


@pytest.mark.parametrize(
    ("available", "query", "gpu_seconds", "expected"),
    [
        ([CPU, INTEGRATED], "auto", 0.5, INTEGRATED),
        ([CPU, INTEGRATED], "auto", 2.0, CPU),
        ([CPU, INTEGRATED], "gpu", 2.0, INTEGRATED),
        ([INTEGRATED], "auto", 2.0, INTEGRATED),
        ([CPU, INTEGRATED, DISCRETE], "auto", 0.5, DISCRETE),
    ],
)
def test_auto_takes_an_integrated_gpu_only_if_it_is_faster(available, query, gpu_seconds, expected, monkeypatch):
    monkeypatch.setattr(devices, "list_devices", lambda: available)
    monkeypatch.setattr(devices, "find_device_error", lambda device: None)
    monkeypatch.setattr(devices, "_create_backend", lambda device: device)
    monkeypatch.setattr(devices, "measure_step_seconds", {CPU: 1.0, INTEGRATED: gpu_seconds}.get)
    assert devices.choose_device(query) == expected


def test_a_devices_speed_is_measured_once(monkeypatch):
    backend = devices.open_backend()
    seconds = device_speed.measure_step_seconds(backend)
    assert 0 < seconds < math.inf
    monkeypatch.setattr(device_speed, "measure_seconds", None)
    assert device_speed.measure_step_seconds(backend) == seconds
