"""Times the labelling page in Chromium, with 200 labels. It needs the extras label and browser.

    python -m benchmarks.label_page FOLDER [--config.FIELD=VALUE ...]

Each image's class is the name of its subfolder. Keys are pressed once the tokens are read.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.pretrained.test_browser import chromium_page, served

LABELS, KEYS = 200, 20
_PHASES = {
    "Before a pause": lambda state: state["encoded"] is None,
    "During the full fit": lambda state: state["isFitting"],
}
_PRESS = """async (key) => {
  const start = performance.now(), frame = () => new Promise(requestAnimationFrame);
  document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  await document.querySelector("figure img").decode();
  await frame();
  const shown = performance.now() - start, pause = () => new Promise((go) => setTimeout(go, 25));
  while (document.getElementById("saved").textContent !== "All saved.") await frame();
  const saved = performance.now() - start;
  while ((await (await fetch("state")).json()).isGuessing) await pause();
  return [shown, saved, performance.now() - start];
}"""


def main() -> None:
    folder = Path(sys.argv[1]).resolve()
    files = np.random.RandomState(0).permutation(sorted(folder.glob("*/*")))[:LABELS]
    classes = sorted({file.parent.name for file in files})
    with tempfile.TemporaryDirectory() as workdir, chromium_page() as page:
        lines = ["file,label,selection", *(f"{file},{file.parent.name},random" for file in files)]
        Path(workdir, "labels.csv").write_text("\n".join(lines))
        with served(f"--data={folder}", f"--workdir={workdir}", *sys.argv[2:]) as (_, address):
            page.goto(address)
            for phase, has_begun in _PHASES.items():
                while not has_begun(page.request.get(f"{address}state").json()):
                    time.sleep(0.2)
                times = []
                for _ in range(KEYS):
                    name = page.locator("figure .file").inner_text().partition("/")[0]
                    times.append(page.evaluate(_PRESS, str((classes.index(name) + 1) % 10)))
                    time.sleep(0.3)
                print(f"{phase}, at a load of {os.getloadavg()[0]:.1f}, in ms:")
                for title, own in zip(
                    ("shown", "saved", "suggested"), np.transpose(times), strict=True
                ):
                    print(f"  {title}: median {np.median(own):.0f}, slowest {own.max():.0f}")


if __name__ == "__main__":
    main()
