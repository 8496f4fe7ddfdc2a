"""Every family of primitives comes out as code that runs, with the same types and values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generated import compiled, main_of
from jax import lax
from jax.experimental import io_callback
from jax.scipy import special

import jaxinspect as ji

M = np.random.default_rng(0).uniform(0.1, 0.9, (4, 4)).astype(np.float32)
ROWS = np.array([3, -1, 0, 9, -7])


def whole(m):
    return (m * 20 - 9).astype(jnp.int32)


def draws(m):
    first, second = jax.random.split(jax.random.fold_in(jax.random.key(7), whole(m)[0, 0]))
    raw = jax.random.wrap_key_data(jax.random.key_data(second))
    return jax.random.uniform(first, (3,)), jax.random.bits(raw), jax.random.PRNGKey(whole(m)[1, 1])


def loops(m):
    def halve(x):
        return lax.while_loop(lambda s: s[0] > m[0, 0] / 9, lambda s: (s[0] / 2, s[1] + 1), (x, 0))

    return [
        halve(m[0, 1]),
        jax.vmap(halve)(m[1]),
        lax.fori_loop(0, whole(m).max(), lambda i, x: x + i, m),
        lax.switch(whole(m)[0, 0], [jnp.sin, jnp.cos, lambda x: x], m),
        lax.scan(lambda c, x: ((c[1], c[0] + x), c[0]), (m[0], m[1]), m, reverse=True),
        lax.scan(lambda c, _: (jnp.cos(c), c), m[0], length=1000),
        lax.scan(lambda c, x: (c + x, x * 2), m[0], m[:0]),
        lax.map(lambda row: row * m[0], m),
    ]


WRITTEN = {
    "elementwise": lambda m: [
        *[f(m) for f in (jnp.arcsin, jnp.cbrt, jnp.exp2, jnp.round, jnp.sign, jnp.log2, jnp.sinc)],
        *[f(m) for f in (special.erfinv, special.gammaln, special.i0e, jax.nn.sigmoid, lax.rsqrt)],
        (-2.0) ** whole(m), 2.0**m, m**-2, (-m) ** 2, -(m**2), m - (m.T - 1), m / (m.T * 3),
        m % 0.3, special.betainc(m, m, m), lax.clamp(0.2, m, 0.5), lax.div(1.0, 0.0),
        lax.reduce_precision(m, 5, 3), lax.select_n(whole(m) % 3, m, m * 2, m * 3),
        jnp.where(m > 0.5, 1.0, -jnp.inf), jnp.copysign(m, -0.0), lax.optimization_barrier(m),
    ],
    "integers": lambda m: [
        whole(m) // 4, lax.div(whole(m), 4), whole(m) % 4, whole(m) >> 1, whole(m) << 2, ~whole(m),
        whole(m).astype(jnp.uint32) ^ np.uint32(0xFFFFFFF0), lax.population_count(whole(m)),
        lax.reduce_sum(whole(m).astype(jnp.int8), (0,)), lax.reduce_and(whole(m), (1,)),
        (m > 0.5).any(0) & True, whole(m) @ whole(m), m.view(jnp.uint8), whole(m) ** 2,
    ],
    "dtypes": lambda m: [
        m.astype(jnp.bfloat16) * 0.1, m.astype(jnp.float16) + 1e-3, m.astype(jnp.float8_e4m3fn),
        jnp.conj(m * (1 - 2j)), jnp.abs(m + 1j), jnp.angle(m + 1j), m.astype(bool),
        jnp.dot(m.astype(jnp.bfloat16), m.astype(jnp.bfloat16), preferred_element_type=jnp.float32),
    ],
    "shapes": lambda m: [
        m[::-1, 1::2], m[2], m[1:1], m[:, None, -1], m.reshape(2, 1, 8).T, jnp.tile(m, (2, 1)),
        lax.reshape(m, (16,), (1, 0)), jnp.split(m, [1]), jnp.split(m, 1), jnp.unstack(m),
        jnp.stack([m, m], 1), jnp.pad(m, 1), jnp.tril(m), jnp.arange(3), m[:1, :1].reshape(()),
        lax.dynamic_slice(m, (whole(m)[0, 2], 1), (2, 2)), m.at[whole(m)[0, 0]].set(0),
        jnp.broadcast_to(m[:, None], (2, 4, 3, 4)), jax.device_put(m),
    ],
    "indexing": lambda m: [
        m[ROWS], m[ROWS[:2], ROWS[1:3]], jnp.take(m, ROWS, 0), m.at[ROWS].get(mode="clip"),
        m.at[ROWS].add(1), m.at[ROWS[2:]].set(2), m.at[:, ROWS].max(0.5), m.at[ROWS[2:]].mul(3),
        m.at[ROWS].min(0.5), m.at[ROWS].subtract(1),
    ],
    "products": lambda m: [
        m @ m[0], m[0] @ m, m[0] @ m[1], jnp.einsum("ab,ac->cb", m, m * m), jnp.outer(m[0], m[1]),
        jnp.einsum("ab,ca->cb", m, m * m), jnp.einsum("ab,ab->a", m, m), m.reshape(2, 2, 4) @ m,
        jnp.einsum("ab,cb->ca", m, m * m), jnp.dot(m, m, precision="highest"),
    ],
    "order": lambda m: [
        jnp.sort(m), jnp.argsort(m), lax.top_k(m, 2), m.argmin(0), jnp.cumsum(m, 1), m.prod(0),
        lax.cummax(m, reverse=True), lax.cumlogsumexp(m),
    ],
    "windows": lambda m: [
        jnp.convolve(m[0], m[1, :2]), lax.reduce_window(m, 0.0, lax.add, (2, 2), (1, 1), "SAME"),
        jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 2), (2, 2), "SAME").sum())(m),
    ],
    "linalg": lambda m: [
        jnp.linalg.solve(m, m[0]), jnp.linalg.qr(m), jnp.linalg.svd(m), jnp.linalg.eigh(m),
        jnp.linalg.slogdet(m), jnp.linalg.eigvals(m), jnp.fft.irfft(jnp.fft.rfft(m)),
    ],
    "random": draws,
    "loops": loops,
}  # fmt: skip

KEPT = {
    "reducers": lambda m: [
        lax.reduce(m, 1.0, lambda a, b: a * b + 0, (0,)),
        jnp.searchsorted(jnp.sort(m[0]), m[1]),
        jnp.asarray(m).at[ROWS[:1]].apply(jnp.sin),
    ],
    "callback": lambda m: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(m.shape, m.dtype), m),
}


def assert_same(function, *arguments):
    program = ji.inspect(function, *arguments)
    got, expected = compiled(main_of(program))(*arguments), compiled(function)(*arguments)
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a).astype(complex), np.asarray(b).astype(complex)
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)
    return program.source()


@pytest.mark.parametrize("family", WRITTEN)
def test_a_family_is_written_out_in_full(family):
    assert "kept(" not in assert_same(WRITTEN[family], M)


@pytest.mark.parametrize("family", KEPT)
def test_an_equation_with_no_text_is_kept(family):
    assert "kept(" in assert_same(KEPT[family], M)


def test_loops_also_run_as_plain_python():
    got, expected = main_of(ji.inspect(loops, M))(M), compiled(loops)(M)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), got, expected)


def test_shard_map_keeps_its_collectives(mesh):
    def centred(block):
        return jnp.tanh(block) - lax.pmean(block.sum(), "i") + lax.axis_index("i")

    mapped = jax.shard_map(centred, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    assert "def centred(block):" in assert_same(mapped, M)
    assert_same(jax.grad(lambda m: (mapped(m) ** 2).sum()), M)


def test_effects_happen_once_and_in_order(capsys):
    seen = []

    def noisy(x):
        jax.debug.print("x is {} or {twice}\n'\"", x, twice=2 * x)
        io_callback(lambda value: seen.append(float(value)), None, x, ordered=True)
        io_callback(lambda value: seen.append(float(value)), None, x + 1, ordered=True)
        return x

    main_of(ji.inspect(noisy, 1.0))(1.0)
    jax.effects_barrier()
    assert seen == [1, 2]
    assert capsys.readouterr().out == "x is 1.0 or 2.0\n'\"\n"


def test_a_primitive_of_a_library_is_not_taken_for_the_one_of_that_name():
    from jax.extend.core import Primitive

    impostor = Primitive("sin")
    impostor.def_impl(lambda x: x + 1)
    impostor.def_abstract_eval(lambda x: x)
    assert main_of(ji.inspect(lambda x: impostor.bind(x), 1.0))(1.0) == 2
