"""The text of the functions that a module gets a copy of, if it uses them."""

HELPERS = {
    "arrays": '''
def arrays(tree):
    """An argument's numbers and NumPy arrays as JAX arrays, without any functions in it."""
    return jax.tree.map(lambda x: None if callable(x) else jnp.asarray(x), tree)
''',
    "like": '''
def like(container, children):
    """A container of the same class and with the same static data, holding other children."""
    return jax.tree.structure(container, lambda x: x is not container).unflatten(children)
''',
    "seed_or": '''
def seed_or(ones, seed):
    """The seed that was given, which must have the shapes of `ones`, or else `ones`."""
    def fit(one, given):
        if not jnp.issubdtype(one.dtype, jnp.inexact):
            return one
        if jnp.shape(given) != one.shape:
            raise TypeError(f'The seed has shape {jnp.shape(given)} where {one.shape} is needed.')
        return jnp.asarray(given, one.dtype)
    if seed is None:
        return ones
    return jax.tree.map(fit, ones, jax.tree.map(lambda x: None if callable(x) else x, seed))
''',
    "switch": '''
def switch(index, branches, *operands):
    """Runs one branch, as plain Python unless JAX is tracing."""
    if isinstance(index, jax.core.Tracer):
        return lax.switch(index, branches, *operands)
    return branches[int(index)](*operands)
''',
    "while_loop": '''
def while_loop(test, step, state):
    """Loops as plain Python, unless JAX is tracing."""
    while not isinstance(go := test(state), jax.core.Tracer):
        if not go:
            return state
        state = step(state)
    return lax.while_loop(test, step, state)
''',
    "masked": '''
def masked(test, step):
    """A step of a loop under vmap. The rows that have finished stay as they are."""
    def masked_step(state):
        go = test(state)
        def choose(new, old):
            return jnp.where(go.reshape(go.shape + (1,) * (new.ndim - go.ndim)), new, old)
        return jax.tree.map(choose, step(state), state)
    return masked_step
''',
    "compiled_loop": '''
def compiled_loop(step, constants, carry, rows, length, reverse):
    """A loop that is too long to run as plain Python, or is empty."""
    def body(carry, row):
        results = tuple(jax.tree.leaves(step(*constants, *carry, *row)))
        return results[:len(carry)], results[len(carry):]
    carry, stacked = lax.scan(body, carry, rows, length, reverse)
    return carry + stacked
''',
}
