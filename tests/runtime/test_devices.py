"""Choosing devices, and what is said of those that are missing or broken."""

import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import support

import kernelgen as kg
from kernelgen.runtime.nvrtc import architecture_for, compile_cuda, ptx_of

DOUBLE = """
import kernelgen as kg, numpy as np
knl = kg.tag_inames(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]"), {"i": "g.0"})
def double(device=None):
    return kg.compile(knl, device)(x=np.arange(3)).tolist()
"""
KNL = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]")


def output_of(code, *first_on_path, **settings):
    """Of a new process, since devices are looked for once."""
    path = os.pathsep.join([*map(str, first_on_path), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "KERNELGEN_DEVICE": ""} | settings
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o700)
    return str(path)


def test_importing_and_generating_code_touch_no_gpu_library():
    code = DOUBLE + (
        "import sys; kg.generate_source(kg.add_dtypes(knl, {'x': 'float32'}))\n"
        "print([m for m in ('pycuda', 'pyopencl', 'cuda.bindings', 'torch') if m in sys.modules])"
    )
    assert output_of(code) == "[]\n"


def test_a_device_that_works_has_its_figures(device):
    info = kg.device_info(device)
    assert info in kg.devices()
    assert info.available
    assert info.name in repr(kg.devices())
    assert info.target == {"cpu": "c"}.get(device, device)
    assert min(info.memory, info.multiprocessors, info.peak_bandwidth) > 0
    assert kg.compile(KNL, info).device == info.id


def test_with_nothing_installed_each_back_end_says_how_to_get_it(tmp_path):
    code = DOUBLE + (
        "import sys; sys.modules.update(pycuda=None, pyopencl=None)\n"
        "print(kg.devices())\n"
        "try: double()\n"
        "except kg.DeviceError as error: print(error)"
    )
    listing, error = output_of(code, PATH=str(tmp_path), CC="").split("no device works.")
    for cure in ("`cuda` extra", "pip install pyopencl", "apt install gcc"):
        assert cure in listing
        assert cure in error


def test_broken_back_ends_say_what_is_wrong(tmp_path):
    (tmp_path / "pycuda").mkdir()
    (tmp_path / "pycuda/__init__.py").touch()
    (tmp_path / "pycuda/driver.py").write_text("raise ImportError('libcuda.so.1 is missing')")
    (tmp_path / "pyopencl.py").write_text(
        "class Error(Exception): pass\ndef get_platforms(): raise Error('PLATFORM_NOT_FOUND')"
    )
    compiler = script(tmp_path / "cc", "echo 'fatal error: no math.h' >&2; exit 1")
    listing = output_of(DOUBLE + "print(kg.devices())", tmp_path, CC=compiler)
    for problem in ("libcuda.so.1 is missing", "No OpenCL driver", "does not work (fatal error"):
        assert problem in listing


def test_an_opencl_driver_that_cannot_build_is_passed_over():
    support.need("opencl")
    support.need("cpu")
    code = DOUBLE + (
        "import sys, pyopencl; sys.modules['pycuda'] = None\n"
        "def fail(*args, **kwargs): raise pyopencl.RuntimeError('error: unknown target CPU')\n"
        "pyopencl.Program.build = fail\n"
        "print(kg.devices(), kg.compile(knl).device)"
    )
    listing = output_of(code, KERNELGEN_NO_CACHE="1")
    assert "cannot build programs (error: unknown target CPU)" in listing
    assert listing.endswith(" cpu\n")


def test_an_opencl_driver_that_crashes_is_passed_over(tmp_path):
    support.need("cpu")
    source = "__attribute__((constructor)) void crash(void) { __builtin_trap(); }"
    command = ["cc", "-shared", "-x", "c", "-", "-o", tmp_path / "driver.so"]
    subprocess.run(command, input=source, text=True, check=True)
    (tmp_path / "driver.icd").write_text(f"{tmp_path}/driver.so\n")
    code = DOUBLE + "import sys; sys.modules['pycuda'] = None; print(kg.devices(), double())"
    listing = output_of(code, OCL_ICD_VENDORS=str(tmp_path))
    assert "An OpenCL driver crashes" in listing
    assert listing.endswith(" [0, 2, 4]\n")


def test_a_kernel_that_fails_after_it_was_queued_is_an_error(monkeypatch):
    support.need("opencl")
    double, failed = kg.compile(KNL, "opencl"), SimpleNamespace(command_execution_status=-5)
    with monkeypatch.context() as patch:
        patch.setattr("pyopencl.enqueue_nd_range_kernel", lambda *args: failed)
        with pytest.raises(kg.DeviceError, match="failed to run a kernel"):
            double(x=np.arange(3))
        double(x=kg.to_device(np.arange(3), "opencl"))
        with pytest.raises(kg.DeviceError, match="failed to run a kernel"):
            kg.synchronize("opencl")
    assert double(x=np.arange(3)).tolist() == [0, 2, 4]


def test_a_compiler_without_openmp_gives_one_thread(tmp_path):
    support.need("cpu")
    real = os.environ.get("CC") or shutil.which("cc") or "gcc"
    body = f'case "$*" in *-fopenmp*|*-march*) exit 1;; esac\nexec {real} "$@"'
    code = DOUBLE + "print(double('cpu'))"
    assert output_of(code, CC=script(tmp_path / "cc", body)) == "[0, 2, 4]\n"


@pytest.mark.parametrize(
    ("capability", "driver", "reason"),
    [((7, 0), 13000, "compute capability 7.0"), ((9, 0), 12040, "serves CUDA 12.4")],
)
def test_a_gpu_that_nvrtc_cannot_serve_is_passed_over(tmp_path, capability, driver, reason):
    support.need("nvrtc")
    (tmp_path / "pycuda").mkdir()
    (tmp_path / "pycuda/__init__.py").touch()
    (tmp_path / "pycuda/driver.py").write_text(f"""
def init(): pass
def get_driver_version(): return {driver}
class Device(int):
    count = staticmethod(lambda: 1)
    def compute_capability(self): return {capability}
""")
    code = DOUBLE + (
        "import sys; sys.modules['pyopencl'] = None\n"
        "print(kg.devices()[0], kg.compile(knl).device, double())"
    )
    listing = output_of(code, tmp_path)
    assert listing.startswith("cuda:0: not available.") and reason in listing
    assert listing.endswith(" cpu [0, 2, 4]\n")


def test_a_gpu_newer_than_nvrtc_gets_ptx():
    support.need("nvrtc")
    source = kg.generate_source(kg.add_dtypes(KNL, {"x": "float32"}))
    assert b".entry kg_" in compile_cuda(source, architecture_for(990))
    assert architecture_for(90, arch_specific=True) == "sm_90a"


def test_no_written_array_is_loaded_through_the_read_only_cache():
    support.need("nvrtc")
    knl = kg.make_kernel("{[i]: 1<=i<n}", "y[i] = x[i] if fresh[i] else y[i-1]", name="fill")
    knl = kg.add_dtypes(knl, {"x,y": "float64", "fresh": "int32"})
    source = kg.generate_source(knl, "cuda")
    assert "double *x" in source
    assert "ld.global.nc.f64" not in ptx_of(source.replace("*x", "*__restrict__ x"), "sm_90")
    assert "double *restrict x" not in kg.generate_source(knl, "opencl")
    in_place = kg.add_dtypes(kg.make_kernel("{[i]: 0<=i<n}", "y[i] += x[i]"), {"x,y": "float64"})
    source = kg.generate_source(in_place, "cuda").replace("*x", "*__restrict__ x")
    assert "ld.global.nc.f64" in ptx_of(source, "sm_90")


def test_a_block_that_an_opencl_device_cannot_hold():
    support.need("opencl")
    code = """
        knl = kg.make_kernel("{[i]: 0<=i<512}", "y[i] = i")
        print(kg.compile(kg.tag_inames(knl, "i:l.0"), "opencl")())
    """
    if "Portable" not in support.find_device("opencl").queue.device.platform.name:
        pytest.skip("only PoCL's limit can be set")
    done = support.run_python(code, check=False, POCL_MAX_WORK_GROUP_SIZE="256")
    assert re.search(r"kernelgen.errors.\w+Error: .*512.*256", done.stderr)


def test_the_environment_names_the_default(device, monkeypatch):
    monkeypatch.setenv("KERNELGEN_DEVICE", device)
    assert kg.compile(KNL).device == kg.empty(1).device == kg.device_info(device).id
    monkeypatch.setenv("KERNELGEN_DEVICE", "gpu")
    with pytest.raises(kg.DeviceError, match="KERNELGEN_DEVICE"):
        kg.compile(KNL)


@pytest.mark.parametrize(
    ("name", "message"),
    [("cdua", "Did you mean 'cuda'"), ("cpu:1", "cpu has 1"), (0, "a device is"), ([], "not \\[")],
)
def test_unknown_devices(name, message):
    with pytest.raises(kg.DeviceError, match=message):
        kg.compile(KNL, name)


def test_a_pyopencl_queue_is_a_device():
    support.need("opencl")
    import pyopencl as cl

    context = cl.Context([support.find_device("opencl").queue.device])
    queue = cl.CommandQueue(context)
    x = kg.to_device([1, 2], queue)
    assert x.handle.buffer.context == context
    for same in (queue, x.device):
        assert kg.compile(KNL, same)(x=x).get().tolist() == [2, 4]
    with pytest.raises(kg.ArgumentError, match="Move it with to_device"):
        kg.compile(KNL, "opencl")(x=x)
    np.testing.assert_array_equal(kg.to_device(x, "opencl"), [1, 2])
