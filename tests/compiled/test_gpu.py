"""What must hold on a GPU. `scripts/gpu` runs this file with nothing but JAX installed.

The tests that need no GPU in particular also run on a second CPU device, so that they stay sound.
"""

import time
import unittest
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format, Layout
from workloads import gpt

import jaxinspect as ji
from jaxinspect.compiled.programs import xla_totals
from jaxinspect.compiled.runner import clocked
from jaxinspect.compiled.timing_inputs import NotTimeableError
from jaxinspect.runtime.devices import find_device, local_devices


def planted(x):
    y = jnp.tanh(x) + 1
    y = jnp.sort(y, axis=0)  # planted
    return y * 2


def loss(w, batch):
    errors = (jnp.tanh(batch["x"] @ w) - batch["x"]) ** 2
    return (errors.mean(1) * batch["labelled"]).sum() / batch["labelled"].sum()  # planted


def train_step(w, batch):
    value, gradient = jax.value_and_grad(loss)(w, batch)
    return w - 0.1 * gradient, value


def batch_of(number, is_empty=False):
    x = np.random.default_rng(number).standard_normal((32, 256), np.float32)
    return {"x": x, "labelled": np.full(32, not is_empty)}


def recurrent(w, xs, edit=lambda body: body):
    def advance(state, x):
        return jnp.sin(jax.nn.gelu((state + x) @ w) @ w.T), None

    return jax.lax.scan(edit(advance), xs[0], xs)[0].mean()


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


class OnAnyDevice:
    device: str

    def setUp(self):
        self.enterContext(jax.default_device(find_device(self.device, "the test")))

    def test_any_step_of_a_donated_run_is_replayed_with_the_same_bits(self):
        step, w, states = jax.jit(train_step, donate_argnums=0), jnp.eye(256), {}
        with ji.record() as rec:
            for number in range(300):
                if number in (7, 150, 280):
                    states[number] = np.array(jnp.copy(w))
                w, _ = step(w, batch_of(number))
        for number, state in states.items():
            (replayed, batch), _ = rec.program("train_step", step=number).arguments
            assert replayed.devices() == w.devices()
            np.testing.assert_array_equal(replayed, state)
            np.testing.assert_array_equal(batch["x"], batch_of(number)["x"])
        assert not [x for x in rec.diagnose() if x.severity != "note"]

    def test_a_late_nan_in_a_donated_run_has_its_step_and_line(self):
        step, w = jax.jit(train_step, donate_argnums=0), jnp.eye(256)
        with ji.record() as rec:
            for number in range(300):
                w, _ = step(w, batch_of(number, is_empty=number == 170))
        finding = rec.diagnose()[0]
        assert (finding.kind, finding.step) == ("nonfinite", 170), finding
        assert finding.location.text.endswith("# planted"), finding

    def test_a_healthy_run_with_an_embedding_has_no_finding(self):
        def update(table, tokens):
            def loss(table):
                return jnp.sin(table.astype("bfloat16")[tokens].astype("float32")).var()

            value, gradient = jax.value_and_grad(loss)(table)
            return table - 10 * gradient, value

        step = jax.jit(update, donate_argnums=0)
        table = jnp.asarray(batch_of(0)["x"])
        with ji.record() as rec:
            for number in range(200):
                table, _ = step(table, np.random.default_rng(number).integers(0, 32, 4096))
        with warnings.catch_warnings(action="ignore"):  # That the bits may differ.
            assert rec.program("update", step=150).arguments
        assert not [x for x in rec.diagnose() if x.kind == "replay" or x.severity != "note"]

    def test_each_of_many_tiny_calls_is_read(self):
        @jax.jit
        def count(x):
            gap = jnp.sqrt(abs(x - 9000) - 0.5)  # planted
            return x + 1, x % 3 == 0, jnp.stack([gap, gap]).astype("bfloat16"), x / 2

        x, numbers = jnp.int32(0), np.arange(12_000)
        with ji.record() as rec:
            for _ in numbers:
                x, *_ = count(x)
        results = rec.history("count").results
        for n, expected in ((0, numbers + 1), (1, numbers % 3 == 0), (3, numbers / 2)):
            np.testing.assert_array_equal(results[f"result[{n}]"], expected)
        [finding] = rec.diagnose()
        assert finding.step == 9000 and finding.location.text.endswith("# planted"), finding

    def test_a_checkpoint_has_the_bits_of_any_dtype_and_layout(self):
        step = jax.jit(lambda xs: [x[::-1] for x in xs], donate_argnums=0)
        numbers = jnp.arange(7 * 33).reshape(7, 33) % 5
        kinds = "bool", "int4", "uint8", "float8_e4m3fn", "bfloat16", "float32", "complex64"
        state = [numbers.astype(x) for x in kinds] + [numbers[:, :0]]
        by_columns = Format(Layout(major_to_minor=(1, 0)), numbers.sharding)
        state.append(jax.device_put(numbers + 1, by_columns))
        expected = [np.array(jnp.copy(x)) for x in state]
        with ji.record() as rec:
            step(state)
        [replayed] = rec.program("<lambda>", step=0).arguments[0]
        for ours, theirs in zip(replayed, expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)

    def test_results_that_are_read_count_once_among_the_arrays_alive(self):
        step, kept = jax.jit(lambda x: (x + 1, x[:3, :5])), []
        state = jnp.ones((8, 8))
        with ji.record() as rec:
            for _ in range(100):
                state, small = step(state)
                kept.append(small), jax.device_get(small)
        [group] = [x for x in rec.alive_arrays.groups if str(x.type) == "f32[3,5]"]
        assert all(
            x - 1 <= y <= x for x, y in zip(rec.alive_arrays.calls, group.counts, strict=True)
        )

    def test_the_peak_is_xlas_and_advice_gives_the_peak_of_its_edit(self):
        args = shaped(64, 512), shaped(97, 256, 64)
        memory = ji.inspect(jax.grad(recurrent), *args).memory()
        compiled = jax.jit(jax.grad(recurrent)).lower(*args).compile()
        assert self.device.startswith(memory.backend) and memory.limit_bytes, memory
        assert (memory.is_estimate, memory.unread) == (False, 0), memory
        assert abs(memory.peak_bytes / xla_totals(compiled) - 1) < 0.01, memory
        assert memory.unattributed_bytes < 0.05 * memory.peak_bytes, memory
        edited = jax.jit(jax.grad(lambda w, xs: recurrent(w, xs, jax.checkpoint)))
        by_hand = xla_totals(edited.lower(*args).compile())
        [advice] = [x for x in memory.advise() if "body of the loop" in x.action]
        assert abs(advice.peak_bytes / by_hand - 1) < 0.1, advice

    def test_an_out_of_memory_error_has_its_line(self):
        @jax.jit
        def table(x):
            return jnp.outer(x, x)  # planted

        rec = ji.record()
        with self.assertRaises((RuntimeError, ValueError)), rec:
            table(jnp.ones(2**23)).block_until_ready()
        finding = rec.findings[0]
        assert finding.kind == "memory" and "256 TiB" in finding.message, finding
        assert finding.location.text.endswith("# planted"), finding

    def test_a_healthy_program_agrees_with_the_cpu(self):
        with jax.default_matmul_precision("highest"):
            program = ji.inspect(train_step, jnp.eye(256), jax.device_put(batch_of(0)))
        comparison = program.compare(jax.devices("cpu")[0])
        assert not comparison and len(comparison.results) == 2, comparison

    def test_a_wrong_line_parts_from_the_cpus_results(self):
        def layer(x, scale):
            hidden = jnp.tanh(x) * scale  # planted
            return hidden.sum(0)

        x = batch_of(0)["x"]
        on_cpu = ji.inspect(lambda x: layer(x, 3.0), jax.device_put(x, jax.devices("cpu")[0]))
        comparison = ji.inspect(lambda x: layer(x, 2.0), jnp.asarray(x)).compare(on_cpu)
        assert comparison.first.location.text.endswith("# planted"), comparison

    def test_the_timeline_finds_a_loader_and_a_wait(self):
        step = jax.jit(lambda w: jax.lax.fori_loop(0, 8, lambda _, w: w @ w, w).sum())
        w, loading_s, waiting_s = jnp.eye(4096 if "gpu" in self.device else 512), 0.0, 0.0
        step(w).block_until_ready()
        if jax.__version_info__ < (0, 8) and step(w).is_ready():
            self.skipTest("Once any callback has failed, this JAX waits within every call.")
        start = time.perf_counter()
        with ji.record() as rec:
            while waiting_s < 0.5:  # Long enough for many samples, on any device.
                assert time.perf_counter() - start < 60, "The calls are not asynchronous."
                if loading_s <= waiting_s:
                    loading_s += clocked(lambda: time.sleep(0.02))
                total, before = step(w), time.perf_counter()
                total.block_until_ready()
                waiting_s += time.perf_counter() - before
        wall_s, by_kind = time.perf_counter() - start, rec.timeline.by_kind
        assert by_kind["python"] > loading_s / 2 and by_kind["waiting"] > waiting_s / 2, by_kind
        assert loading_s + waiting_s < sum(by_kind.values()) <= wall_s, by_kind

    def test_a_product_has_its_flops_and_bytes(self):
        whole = ji.inspect(jnp.matmul, *[shaped(1024, 1024)] * 2).profile().roofline.whole
        assert abs(whole.flops / (2 * 1024**3) - 1) < 0.02, whole
        assert whole.nbytes >= 3 * 4 * 1024**2 and whole.bound, whole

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
        super().setUp()

    def test_the_kernels_of_a_gradient_land_on_nodes(self):
        program = ji.inspect(jax.grad(gpt.loss), gpt.init(2), gpt.batch())
        profile = program.profile(device=self.device)
        assert profile.unattributed_s < 0.1 * profile.operations_s, profile
        assert all(span.track.startswith("GPU ") for span in profile.spans)
        assert profile.flops > 0 and profile.peak_bytes > 0

    def test_no_kernel_is_hidden_in_a_cuda_graph(self):
        profile = ji.inspect(gpt.loss, gpt.init(2), gpt.batch()).profile()
        assert profile.operations, profile
        assert "command_buffer" not in {x.name.partition(".")[0] for x in profile.operations}
        assert all(x.line is not None for x in profile.operations if x.kind != "transfer"), profile

    def test_the_copies_that_a_loop_makes_on_other_streams_land_on_nodes(self):
        profile = ji.inspect(jax.grad(recurrent), shaped(64, 512), shaped(97, 256, 64)).profile()
        assert profile.unattributed_s < 0.02 * profile.operations_s, profile

    def test_the_products_of_a_library_count_as_flops(self):
        def chain(x):
            return x @ x @ x.T

        program = ji.inspect(chain, jax.ShapeDtypeStruct((4096, 4096), "bfloat16"))
        for flops in (program.profile().flops, program.memory().flops):
            assert abs(flops / (4 * 4096**3) - 1) < 0.02, flops

    def test_cudnns_attention_counts_as_flops(self):
        def attend(q):
            return jax.nn.dot_product_attention(q, q, q, is_causal=True, implementation="cudnn")

        q = jax.ShapeDtypeStruct((8, 4096, 16, 128), "bfloat16")
        profile = ji.inspect(attend, q).profile()
        whole, expected = profile.roofline.whole, 4 * 8 * 16 * 128 * 4096**2 / 2
        assert abs(profile.flops / expected - 1) < 0.02, profile.flops
        assert whole.bound == "compute" and 0.3 < whole.of_limit < 1.1, whole

    def test_a_nan_in_a_small_array_outside_jit_is_found(self):
        good, bad = jnp.ones(2), -jnp.ones(2)
        with ji.record() as rec:
            for number in range(3000):
                jnp.sqrt(bad if number == 2000 else good)  # planted
        assert rec.diagnose()[0].location.text.endswith("# planted")

    def test_cudnns_attention_is_diagnosed_and_cannot_go_to_the_cpu(self):
        def attend(q, scale):
            q = q * jnp.sqrt(scale).astype(q.dtype)  # planted
            mixed = jax.nn.dot_product_attention(q, q, q, implementation="cudnn")
            return mixed.astype("float32").var()

        q = jax.random.normal(jax.random.key(0), (2, 128, 4, 64), "bfloat16")
        program = ji.inspect(jax.grad(attend), q, 0.5)
        assert not [x for x in program.diagnose() if x.severity != "note"]
        assert program.diagnose(q, -0.5)[0].location.text.endswith("# planted")
        assert not program.compare("float64")
        with self.assertRaisesRegex(ValueError, r"test_gpu.py:\d+ cannot run on cpu:0"):
            program.compare("cpu")

    def test_a_callback_of_the_wrong_shape_is_the_only_finding(self):
        @jax.jit
        def energy(x):
            return jax.pure_callback(lambda x: np.ones(10, "float32"), x, x).sum()  # planted

        rec = ji.record()
        with self.assertRaises((RuntimeError, ValueError)), self.assertLogs("jax"), rec:
            float(energy(jnp.ones(8)))
        jax._src.dispatch.runtime_tokens.clear()
        [finding] = rec.diagnose()
        assert finding.kind == "callback" and finding.location.text.endswith("# planted"), finding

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
