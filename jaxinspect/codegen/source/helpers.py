"""The text of the functions that a module gets a copy of, if it uses them."""

HELPERS = {
    "array": '''
def array(x, name, traced):
    """An argument as a JAX array. The code below is right only for the type that was traced."""
    x = jnp.asarray(x)
    if (given := f'{x.dtype}{list(x.shape)}') != traced:
        raise TypeError(f'{name} is {given}, but was traced as {traced}. Inspect it again.')
    return x
''',
    "arrays": r'''
def arrays(tree, name, traced, count):
    """The same for each array of a pytree. In a path of `traced`, # is any number."""
    def check(steps, x):
        path = jax.tree_util.keystr(steps)
        return array(x, name + path, traced.get(path) or traced.get(re.sub(r'\d+', '#', path)))
    tree = jax.tree.map(lambda x: None if callable(x) else x, tree)
    if (given := len(jax.tree.leaves(tree))) != count:
        raise TypeError(f'{name} has {given} arrays, but was traced with {count}.')
    return jax.tree.map_with_path(check, tree)
''',
    "describe": r'''
def describe(value):
    """A static value, or the static part of a pytree, as text. A long one ends in a checksum."""
    def spell(x, depth=4):
        if not depth or hasattr(x, 'shape') or isinstance(x, type(re)):
            return ''
        if hasattr(x := getattr(x, '__wrapped__', x), '__code__'):
            constants = [y for y in x.__code__.co_consts if not hasattr(y, 'co_code')]
            held = [spell(cell.cell_contents, depth - 1) for cell in x.__closure__ or ()]
            return f'{x.__name__}{x.__code__.co_names, x.__code__.co_code, constants, held}'
        fields = getattr(x, '__dict__', {}) if type(x).__repr__ is object.__repr__ else {}
        return repr(x) + ''.join(f' {key}={spell(y, depth - 1)}' for key, y in fields.items())
    leaves, structure = jax.tree.flatten(value)
    text = ' '.join(filter(None, map(spell, leaves)))
    text += '' if structure.num_nodes == len(leaves) == 1 else f' {structure}'
    text = re.sub(r' at 0x\w+', '', text).strip()
    return text if len(text) < 50 else f'{text[:36]}... {zlib.crc32(ascii(text).encode()):08x}'
''',
    "check_static": '''
def check_static(value, name, traced):
    """Tracing built these settings into the code below."""
    if (given := describe(value)) != traced:
        raise TypeError(f'{name} is {given}, but was traced as {traced}. Inspect it again.')
''',
    "without_settings": '''
def without_settings(tree, name, traced):
    """The pytree with None for each leaf that tracing built into the code below."""
    def check(steps, x):
        path = jax.tree_util.keystr(steps)
        return check_static(x, name + path, traced[path]) if path in traced else x
    return jax.tree.map_with_path(check, tree)
''',
    "no_derivative": '''
@jax.custom_jvp
def no_derivative(x):
    """Marks where a custom rule of the program is missing here, so a derivative would be wrong."""
    return x


@no_derivative.defjvp
def no_derivative_jvp(primals, tangents):
    raise TypeError('This derivative needs a custom rule that the module lacks. Write the source '
                    'of program.adjoint() or program.tangent() instead.')
''',
    "like": '''
def like(container, children):
    """A container of the same class and with the same static data, holding other children."""
    return jax.tree.structure(container, lambda x: x is not container).unflatten(children)
''',
    "with_static": '''
def with_static(tree, static):
    """The pytree with its functions and settings, by their places among its arrays and Nones."""
    leaves, structure = jax.tree.flatten(tree, lambda x: x is None)
    return structure.unflatten([static.get(place, x) for place, x in enumerate(leaves)])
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

NEEDS = {
    "arrays": ("array", "import re"),
    "describe": ("import re", "import zlib"),
    "check_static": ("describe",),
    "without_settings": ("check_static",),
}
"""The other helpers and the imports that a helper uses."""
