"""Times the labelling page in Chromium, with 200 labels. It needs the extras label and browser.

    python -m benchmarks.label_page FOLDER [--config.FIELD=VALUE ...]

Each image's class is the name of its subfolder. Keys are pressed while the full fit runs.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.pretrained.browsing import VIEWPORT, Tab, chromium, served

LABELS, MOST_KEYS, PAUSE_SECONDS = 200, 40, 0.5
_PRESS = """async (key) => {
  const start = performance.now(), frame = () => new Promise(requestAnimationFrame);
  document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  await document.querySelector("#stage img").decode();
  await frame();
  const shown = performance.now() - start;
  while (document.getElementById("saved").textContent !== "All saved.") await frame();
  return [shown, performance.now() - start];
}"""


def main() -> None:
    folder = Path(sys.argv[1]).resolve()
    files = np.random.RandomState(0).permutation(sorted(folder.glob("*/*")))[:LABELS]
    classes = sorted({file.parent.name for file in files})
    with tempfile.TemporaryDirectory() as workdir, chromium() as browser:
        lines = ["file,label,selection", *(f"{file},{file.parent.name},random" for file in files)]
        Path(workdir, "labels.csv").write_text("\n".join(lines))
        with served(f"--data={folder}", f"--workdir={workdir}", *sys.argv[2:]) as (_, address):
            tab, times = Tab(browser.new_context(viewport=VIEWPORT), address), []
            while "Fitting" not in tab.at("#fitting").text_content():
                time.sleep(PAUSE_SECONDS)
            while "Fitting" in tab.at("#fitting").text_content() and len(times) < MOST_KEYS:
                name = tab.at("#stage .file").text_content().partition("/")[0]
                idle, _ = tab.page.evaluate(_PRESS, "F9")
                key = str((classes.index(name) + 1) % 10)
                times.append([*tab.page.evaluate(_PRESS, key), idle])
                time.sleep(PAUSE_SECONDS)
    print(f"{len(times)} keys during the full fit, at a load of {os.getloadavg()[0]:.1f}, in ms:")
    titles = "shown", "saved", "a frame after a key that does nothing"
    for title, own in zip(titles, np.transpose(times), strict=True):
        median, most = np.percentile(own, [50, 90])
        print(f"  {title}: median {median:.0f}, 9 in 10 within {most:.0f}, slowest {own.max():.0f}")


if __name__ == "__main__":
    main()
