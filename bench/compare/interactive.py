"""The napari preview and the Python loop.

**Preview.** The Pixels widget runs in a real napari window, on a 512 × 512 training image, with compiled kernels
cached. A script paints 12 strokes of 40 × 4 pixels, alternating between two classes. Each time runs from the end of a
stroke until the new preview has been drawn. It is the CPU time of all threads, including the software OpenGL renderer.
The first preview is that of the second stroke.

**Loop.** A Python process calls `Library.from_manifest`, and then `segment` and `save` for each target. The peer is
`fusion-engine segment` with the same manifests. Both are complete processes on one thread, and the times are CPU
time divided by the number of targets. The ratio is the command's time over the loop's. ACDC's targets are the ED and ES
frames of four subjects: the command aligns both frames of a subject together, whereas each call aligns
its own, so their labels are not identical.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from scipy import ndimage

from bench.harness import Context, ResultRow, compare_times, run_process
from bench.pipelines import run_segment
from fusion_engine.io.manifest import read_manifest
from fusion_engine.io.reading import read_labels, read_volume

_SIDE, _STROKE_COUNT, _STROKE_LENGTH, _BRUSH_SIZE = 512, 12, 40, 4
_POLL_INTERVAL_MS = 50
_PREVIEW_SETS = {"Electron microscopy": "lucchi", "H&E in colour": "monuseg"}
_LOOP_SETS = {"Hippocampus": ("hippocampus/atlases_20.csv", 10), "ACDC": ("acdc/atlases.csv", 8)}
_LOOP_SCRIPT = """
import csv, sys
import fusion_engine as fe
atlases, targets, out = sys.argv[1:]
library = fe.Library.from_manifest(atlases, threads=1)
for row in csv.DictReader(open(targets)):
    result = library.segment(row["image"], phase=row["phase"] or None, threads=1)
    result.save(f"{out}/{row['id']}_labels.nii.gz")
"""


def run_benchmark(context: Context) -> list[ResultRow]:
    manifests = [str(context.data_directory / name / "train.csv") for name in _PREVIEW_SETS.values()]
    command = ["xvfb-run", "-a", "-s", "-screen 0 1400x900x24", sys.executable, "-m", __name__, *manifests]
    rows = []
    for name, (first, *later) in zip(_PREVIEW_SETS, json.loads(subprocess.check_output(command))):
        rows += [
            ResultRow(f"{name}: from a stroke to the preview, median and maximum", _format_times(later)),
            ResultRow(f"{name}: the first preview", f"{first:.2f} s"),
        ]
    return rows + [row for name, arguments in _LOOP_SETS.items() for row in compare_loop(context, name, *arguments)]


def compare_loop(context: Context, name: str, manifest: str, target_count: int) -> list[ResultRow]:
    atlases = context.data_directory / manifest
    rows = read_manifest(atlases.with_name("targets.csv"))[:target_count]
    targets = context.write_manifest(f"{name}.csv", rows)
    outputs = [context.work_directory / f"{name}_{kind}" for kind in ("loop", "command")]
    command_usage = run_segment(atlases, targets, outputs[1])
    loop_usage = run_process(sys.executable, "-c", _LOOP_SCRIPT, atlases, targets, outputs[0])
    pairs = [[read_labels(out / f"{row.id}_labels.nii.gz").to_values() for out in outputs] for row in rows]
    times = loop_usage.cpu_seconds / len(rows), command_usage.cpu_seconds / len(rows)
    return [
        compare_times(f"{name}: `library.segment` in a loop, per target", *times, "`segment`"),
        ResultRow(
            f"{name}: targets with the command's labels", f"{sum(np.array_equal(*p) for p in pairs)} of {len(rows)}"
        ),
    ]


def time_previews(manifests: list[Path]) -> list[list[float]]:
    """Return, per manifest, the CPU seconds from each stroke but the first to its preview."""
    import napari
    from qtpy.QtCore import QEventLoop, QTimer

    from fusion_engine.viewer.pixels import PixelsWidget

    def wait_until_drawn() -> None:
        is_busy, loop = True, QEventLoop()
        while is_busy:  # the last interval lets Qt draw the result
            is_busy = widget.is_busy
            QTimer.singleShot(_POLL_INTERVAL_MS, loop.quit)
            loop.exec()

    results = []
    for manifest in manifests:
        row, viewer = read_manifest(manifest)[0], napari.Viewer()
        volume, labels = read_volume(row.image), read_labels(row.labels).indices[0, :_SIDE, :_SIDE] > 0
        viewer.add_image(np.moveaxis(volume.values[0, :, 0, :_SIDE, :_SIDE], 0, -1).squeeze())
        viewer.window.add_dock_widget(widget := PixelsWidget(viewer))
        widget.select_image(viewer.layers[0])
        layer, rng, times = widget.session.get_current().strokes_layer, np.random.default_rng(0), []
        wait_until_drawn()
        for index in range(_STROKE_COUNT):
            is_class = labels == index % 2
            y, x = rng.choice(np.argwhere(ndimage.minimum_filter(is_class, _BRUSH_SIZE)))
            stroke = np.zeros_like(is_class)
            stroke[y : y + _BRUSH_SIZE, x : x + _STROKE_LENGTH] = True
            start = time.process_time()
            layer.data_setitem(np.nonzero(stroke & is_class), 1 + index % 2)
            wait_until_drawn()
            times.append(time.process_time() - start)
        assert viewer.layers["Preview"].data.all()
        results.append(times[1:])
        viewer.close()
    return results


def _format_times(times: list[float]) -> str:
    return f"{np.median(times):.2f} s, {max(times):.2f} s"


if __name__ == "__main__":
    print(json.dumps(time_previews(list(map(Path, sys.argv[1:])))))
