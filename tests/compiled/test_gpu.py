"""What must hold on a GPU. `scripts/gpu` runs this file with nothing but JAX installed.

The tests that need no GPU in particular also run on a second CPU device, so that they stay sound.
"""

import unittest

import jax
import jax.numpy as jnp
import numpy as np
from workloads import gpt

import jaxinspect as ji
from jaxinspect.compiled.timing_inputs import NotTimeableError
from jaxinspect.runtime.devices import local_devices


def planted(x):
    y = jnp.tanh(x) + 1
    y = jnp.sort(y, axis=0)  # planted
    return y * 2


class OnAnyDevice:
    device: str

    def test_it_is_compared_with_the_cpu(self):
        x = np.linspace(0, 1, 2**16, dtype="float32")
        _, timing = ji.inspect(jnp.sin, x).time(devices=["cpu:0", self.device])
        assert timing.device == self.device and timing.bytes_in == timing.bytes_out == x.nbytes
        assert timing.transfer_in.low > 0 and timing.transfer_out.low > 0
        assert timing.difference < 1e-5

    def test_a_planted_slow_line_in_a_loop_comes_first(self):
        def loop(x):
            return jax.lax.scan(lambda c, _: (planted(c), None), x, length=3)[0]

        program = ji.inspect(loop, jax.ShapeDtypeStruct((1024, 64), "float32"))
        profile = program.profile(device=self.device)
        assert profile.by_line[0].location.text.endswith("# planted"), profile

    def test_a_lack_of_memory_is_explained(self):
        program = ji.inspect(lambda x: jnp.full((2**24, 2**24), x), 1.0)
        with self.assertRaisesRegex(NotTimeableError, f"{self.device} ran out of memory"):
            program.time(devices=self.device)


class OnSecondCpu(OnAnyDevice, unittest.TestCase):
    device = "cpu:1"


class OnGpu(OnAnyDevice, unittest.TestCase):
    device = "gpu:0"

    def setUp(self):
        if not any(device.platform == "gpu" for device in local_devices()):
            self.skipTest("JAX sees no GPU")

    def test_the_kernels_of_a_gradient_land_on_nodes(self):
        program = ji.inspect(jax.grad(gpt.loss), gpt.init(2), gpt.batch())
        profile = program.profile(device=self.device)
        assert profile.unattributed_s < 0.1 * profile.operations_s, profile
        assert all(span.track.startswith("GPU ") for span in profile.spans)
        assert profile.flops > 0 and profile.peak_bytes > 0

    def test_its_memory_is_known(self):
        stats = jax.devices("gpu")[0].memory_stats()
        assert 0 <= stats["bytes_in_use"] < stats["bytes_limit"]

    def test_a_subcall_from_the_cpu_runs_there(self):
        x = jax.device_put(np.arange(4.0), jax.devices("cpu")[0])
        with ji.record() as rec:
            y = jax.block_until_ready(jax.jit(ji.accelerate(jnp.sin, dev="gpu"))(x))
        np.testing.assert_allclose(y, np.sin(x), rtol=1e-5)
        assert [(call.device, call.calls) for call in rec.callbacks] == [("gpu:0", 1)]


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    unittest.main(verbosity=2)
