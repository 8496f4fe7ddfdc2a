"""The text of the functions that a module gets a copy of, if it uses them."""

HELPERS = {
    "arrays": '''
def arrays(tree):
    """Makes JAX arrays of the numbers and NumPy arrays in an argument."""
    return jax.tree.map(lambda x: x if callable(x) else jnp.asarray(x), tree)
''',
    "seed_or": '''
def seed_or(ones, seed):
    """The seed that was given, which must have the shapes of `ones`, or else `ones`."""
    if seed is None:
        return ones
    given, needed = jax.tree.map(jnp.shape, seed), jax.tree.map(jnp.shape, ones)
    if jax.tree.leaves(given) != jax.tree.leaves(needed):
        raise ValueError(f'The seed has shape {given}. Pass one of shape {needed}.')
    return jax.tree.map(lambda one, x: jnp.asarray(x, one.dtype), ones, seed)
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
