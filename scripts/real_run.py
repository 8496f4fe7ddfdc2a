"""Trains a transformer with four planted faults in JupyterLab, and finds each from the panel alone.

`real_run.py FOLDER` leaves a picture of each tab there, light and dark, and renews the README's.
It needs about 8 GB of memory, and takes minutes.
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))
from browsing import Lab, Panel, chromium, lab_server  # noqa: E402

PATIENCE_MS = 1_200_000
SET_UP = """\
%load_ext jaxinspect
import sys, time, jax, jax.numpy as jnp, numpy as np, optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
sys.path.insert(0, "site-packages")
import minilm

jax.config.update("jax_num_cpu_devices", 8)
mesh = Mesh(jax.devices(), ("data",))
model = minilm.Transformer(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adamw(1e-4), wrt=nnx.Param)

def place(x):
    is_split = x.ndim == 2 and len(x) != minilm.VOCABULARY
    return jax.device_put(x, NamedSharding(mesh, P("data") if is_split else P()))

nnx.update((model, optimizer), jax.tree.map(place, nnx.state((model, optimizer))))

def load(step):
    time.sleep(2)
    tokens = np.random.default_rng(step).integers(100, size=(8, 17))
    lengths = [16] * 7 + [0 if step == 20 else 9]
    return place(tokens), place(np.arange(16) < np.array(lengths)[:, None])"""
TRAIN = """\
%%jaxinspect
@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, tokens, mask):
    loss, grads = nnx.value_and_grad(lambda model: model(tokens, mask))(model)
    optimizer.update(model, grads)
    return loss

losses = jnp.zeros(24)
for step in range(24):
    loss = train_step(model, optimizer, *load(step))
    losses.at[step].set(float(loss))"""


def photograph_tabs(lab: Lab, panel: Panel, folder: Path) -> None:
    for theme in ("Dark", "Light"):
        lab.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(lab.page.locator("#jupyterlab-splash")).to_have_count(0)
        for name in panel.root.get_by_role("tab").all_inner_texts():
            panel.tab(name := re.split(r"[\d\s]", name)[0])
            lab.page.wait_for_timeout(500)
            panel.root.screenshot(path=folder / f"{name}-{theme}.png".lower())


def find_the_faults(panel: Panel) -> None:
    nan = panel.findings.first
    expect(nan).to_contain_text("step 20", timeout=1000)
    expect(nan).to_contain_text("model.pool", timeout=1000)
    for words in ("update of losses is thrown away", "embed.embedding"):
        expect(panel.findings.filter(has_text=words).first).to_be_attached(timeout=1000)
    panel.tab("Timeline")
    expect(panel.rows.filter(has_text="time.sleep(2)").first).to_be_visible(timeout=1000)


def main(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    expect.set_options(timeout=PATIENCE_MS)
    with (
        tempfile.TemporaryDirectory() as home,
        lab_server(Path(home)) as server,
        sync_playwright() as playwright,
    ):
        Path(home, "site-packages").mkdir()
        shutil.copy(ROOT / "tests/workloads/minilm.py", Path(home, "site-packages"))
        page = chromium(playwright).new_page(viewport={"width": 1050, "height": 1100})
        page.set_default_timeout(PATIENCE_MS)
        lab = Lab(page, *server)
        lab.run(SET_UP, TRAIN)
        panel = lab.panel(1)
        panel.root.screenshot(path=folder / "first.png")
        panel.button("Diagnose").click()
        expect(panel.root.get_by_text("✓ Diagnosed")).to_be_visible()
        print("\n\n".join(panel.findings.all_inner_texts()), flush=True)
        lab.cells.nth(1).screenshot(path=ROOT / "docs/images/real-run.png")
        photograph_tabs(lab, panel, folder)
        panel.tab("Findings")
        find_the_faults(panel)
        lab.shut_down_kernels()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
