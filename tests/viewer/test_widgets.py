"""Both widgets in a real window. They share a module, and so a process, because opening napari takes seconds."""

import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from qtpy.QtCore import QPoint, Qt

import fusion_engine as fe
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.orientation import Reordering
from fusion_engine.io.label_legends import COLOR_TABLE_NAMES, write_color_table
from fusion_engine.io.manifest import read_manifest
from fusion_engine.io.reading import read_labels
from fusion_engine.io.tables import write_table
from fusion_engine.io.writing import write_image
from fusion_engine.jobs import review
from fusion_engine.runtime.errors import OutputError
from fusion_engine.runtime.pool import check_cancelled
from fusion_engine.runtime.progress import track_progress
from tests.support.cohorts import generate_frame
from tests.support.files import read_table

TIMEOUT_MS = 600_000  # the first use of a kernel compiles it
DISC = np.hypot(*(np.indices((64, 80)) - [[[32]], [[40]]])) < 18
EXPECTED = 1 + DISC
HEART = generate_frame(3)
FLIP = Reordering.from_axes(HEART.grid, (2, 0, 1), (0, 2))
LEGEND = LabelLegend({1: "<b>right</b>", 2: "myocardium", 3: "left"}, {3: (10, 20, 250)})


def make_image(shape=DISC.shape, seed=0):
    return np.random.default_rng(seed).normal(60 + 100 * np.broadcast_to(DISC, shape), 10).clip(0, 255).astype(np.uint8)


def paint_strokes(layer, *position):
    for value, row, columns in ((1, 6, range(4, 76)), (1, 32, range(4, 18)), (2, 32, range(26, 54))):
        with layer.block_history():
            for column in columns:
                layer.paint((*position, row, column), value)


def to_widget_position(viewer, point):
    """Convert the displayed world coordinates `point` to a position on the canvas."""
    widget, camera = viewer.window._qt_viewer.canvas.native, viewer.scene.camera
    y, x = np.subtract(point, camera.center[-2:]) * camera.zoom
    return QPoint(round(x + widget.width() / 2), round(y + widget.height() / 2))


def drag_mouse(viewer, qtbot, points):
    widget, positions = viewer.window._qt_viewer.canvas.native, [to_widget_position(viewer, point) for point in points]
    qtbot.mousePress(widget, Qt.MouseButton.LeftButton, pos=positions[0])
    for position in positions:
        qtbot.mouseMove(widget, position)
        qtbot.wait(30)  # VisPy drops mouse moves that follow each other within 10 ms
    qtbot.mouseRelease(widget, Qt.MouseButton.LeftButton, pos=positions[-1])


@pytest.fixture
def wait_until_idle(qtbot):
    def wait(widget):
        qtbot.waitUntil(lambda: not getattr(widget, "is_busy", widget.runner.is_busy), timeout=TIMEOUT_MS)
        return widget.runner.status_label.text()

    return wait


@pytest.fixture
def open_pixels(open_widget, wait_until_idle, qtbot):
    def open_pixels_widget():
        widget = open_widget("Pixels")
        qtbot.waitUntil(widget.isVisible)
        widget.preset_box.setCurrentText("fast")
        wait_until_idle(widget)
        return widget

    return open_pixels_widget


def test_mouse_strokes_update_preview_on_screen(window, open_pixels, wait_until_idle, qtbot):
    window.add_image(make_image())
    widget = open_pixels()
    for index, points in enumerate([[(6, 4), (6, 75), (58, 75)], [(32, 26), (32, 54)]]):
        item = widget.class_list.visualItemRect(widget.class_list.item(index))
        qtbot.mouseClick(widget.class_list.viewport(), Qt.MouseButton.LeftButton, pos=item.center())
        drag_mouse(window, qtbot, points)
    wait_until_idle(widget)
    assert np.mean(window.layers["Preview"].data == EXPECTED) > 0.9
    screenshot = window.screenshot(canvas_only=True, flash=False)
    inside, outside = (
        screenshot[point.y(), point.x()]
        for point in (to_widget_position(window, (42, 40)), to_widget_position(window, (56, 8)))
    )
    assert (inside[:3].argmax(), outside[:3].argmax()) == (1, 0)  # class 2 is green, and class 1 red
    widget.uncertainty_checkbox.setChecked(True)
    uncertainty = window.layers["Uncertainty"]
    assert uncertainty.visible and uncertainty.data.max() > uncertainty.data[32, 40] + 20
    window.layers.selection.active.undo()
    wait_until_idle(widget)
    assert "Preview" not in window.layers


@pytest.mark.parametrize(
    ("shape", "options", "axes"),
    [
        ((5, 6, 2, 64, 80), {}, "TZCYX"),
        ((2, 6, 64, 80), {"channel_axis": 0, "scale": (3, 0.5, 0.5), "translate": (9, -20, 5)}, "ZYX"),
        ((3, 6, 64, 80), {"rgb": True}, "ZYX"),
    ],
)
def test_preview_follows_plane_in_view(shape, options, axes, window, open_pixels, wait_until_idle):
    image = make_image(shape)
    z_axis = axes.index("Z") + bool(options.keys() & {"rgb", "channel_axis"})
    moved = np.moveaxis(image, z_axis, 0)
    moved[5] = np.roll(moved[5], 12, axis=-1)
    added = window.add_image(np.moveaxis(image, 0, -1) if "rgb" in options else image, **options)
    widget, layers = open_pixels(), added if "channel_axis" in options else [added]
    widget.select_image(*layers)
    annotation = widget.session.current
    assert annotation.axes == widget.axes_edit.text() == axes
    paint_strokes(annotation.strokes_layer, *[1] * (len(axes) - 2))
    window.dims.set_current_step(axes.index("Z"), 5)
    wait_until_idle(widget)
    preview = window.layers["Preview"]
    assert np.mean(preview.data[window.dims.current_step[:-2]] == np.roll(EXPECTED, 12, axis=-1)) > 0.9
    assert np.array_equal(preview.extent.world, layers[0].extent.world)
    assert np.count_nonzero(preview.data) == DISC.size * (2 if "C" in axes else 1)


def test_strokes_survive_switching_reopening_and_deletion(window, open_pixels, wait_until_idle, qtbot):
    first, second = (window.add_image(make_image((6, 64, 80), seed), name=str(seed)) for seed in (0, 1))
    widget = open_pixels()
    widget.select_image(first)
    paint_strokes(widget.session.current.strokes_layer, 2)
    painted = widget.session.current.strokes_layer.data.copy()
    widget.class_list.item(1).setText("disc")
    widget.set_axes("tyx")
    widget.set_axes("XYZT")
    assert "3 different letters" in wait_until_idle(widget) and widget.axes_edit.text() == "TYX"
    widget.select_image(second)
    wait_until_idle(widget)
    assert not first.visible and window.layers["Preview"].data.any()  # learned from the first image
    window.window.remove_dock_widget(widget)
    widget.deleteLater()

    widget = open_pixels()
    widget.select_image(first)
    annotation = widget.session.current
    assert np.array_equal(annotation.strokes_layer.data, painted)
    assert (annotation.axes, widget.class_list.item(1).text()) == ("TYX", "disc")
    assert sum(layer.name.startswith("Preview") for layer in window.layers) <= 1
    annotation.strokes_layer.paint((4, 50, 50), 3)
    painted = annotation.strokes_layer.data.copy()
    window.layers.remove(annotation.strokes_layer)
    qtbot.waitUntil(annotation.backup.path.exists, timeout=TIMEOUT_MS)
    widget.select_image(first)
    widget.set_axes("TYX")
    widget.load_strokes(annotation.backup.path)
    wait_until_idle(widget)
    assert np.array_equal(widget.session.current.strokes_layer.data, painted) and widget.class_list.count() == 3


def test_saved_model_predicts_files_as_widget_does(window, open_pixels, wait_until_idle, tmp_path):
    (images := tmp_path / "images").mkdir()
    for seed in range(2):
        channels = np.stack([np.roll(make_image(seed=seed + 5), 30, axis=1), make_image(seed=seed)])
        metadata = {"axes": "CYX", "Channel": {"Name": ["other", "disc"]}, "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
        tifffile.imwrite(images / f"{seed}.ome.tif", channels, metadata=metadata)
    widget = open_pixels()
    widget.open_image(images / "0.ome.tif")
    wait_until_idle(widget)
    widget.save_model(tmp_path / "disc.model")
    assert "paint at least two classes" in wait_until_idle(widget)
    widget.select_image(window.layers["0 disc"])
    paint_strokes(widget.session.current.strokes_layer)
    widget.class_list.item(1).setText("disc")
    widget.train()
    wait_until_idle(widget)
    model, segmentation = widget.model, window.layers[f"{widget.session.current.name} segmentation"].data
    assert np.mean(segmentation == EXPECTED) > 0.9
    widget.save_model(images / "0.ome.tif")
    assert "is an input" in wait_until_idle(widget)
    widget.save_model(tmp_path / "disc.model")
    wait_until_idle(widget)
    loaded = fe.PixelClassifier.load(tmp_path / "disc.model")
    assert (loaded.model_.channels.names, loaded.model_.label_names) == (("disc",), {2: "disc"})
    assert np.array_equal(sitk.GetArrayFromImage(loaded.predict(images / "0.ome.tif")), segmentation)
    widget.run_on_directory(images, tmp_path / "out")
    assert "0 failed" in wait_until_idle(widget) and widget.model is model
    results = read_manifest(tmp_path / "out/summary.csv")
    assert len(results) == 2 and np.array_equal(read_labels(results[0].labels).to_values()[0], segmentation)


def test_task_shows_progress_and_is_cancelled(open_pixels, wait_until_idle, qtbot):
    widget, threads = open_pixels(), []

    def run_until_cancelled():
        threads.append(threading.current_thread())
        with track_progress("Counting", 7) as advance:
            advance()
            while not threading.Event().wait(0.01):
                check_cancelled()

    widget.runner.start_task("Working", run_until_cancelled, pytest.fail)
    qtbot.waitUntil(lambda: widget.runner.progress_bar.value() == 1, timeout=TIMEOUT_MS)
    assert widget.runner.progress_bar.maximum() == 7 and threads != [threading.main_thread()]
    qtbot.mouseClick(widget.runner.cancel_button, Qt.MouseButton.LeftButton)
    assert wait_until_idle(widget) == "Cancelled"


@pytest.fixture
def run(tmp_path):
    """Return a run of three cases. `flipped` is `upright` stored in another order, and `missing` has no image."""
    flipped = replace(HEART, channels=(FLIP.reorder_image(HEART.image),))
    cases = {"upright": (HEART, HEART.labels), "flipped": (flipped, FLIP.reorder_labels(HEART.labels))}
    for name, (scan, labels) in cases.items():
        write_image(tmp_path / f"{name}.nii", scan.image.voxels, scan.image)
        write_image(tmp_path / f"run/{name}_labels.nii.gz", labels.to_values(), scan.image)
    rows = [("upright", "ok"), ("missing", "failed"), ("flipped", "suspect")]
    write_table(
        tmp_path / "run/summary.csv",
        [
            {"id": name, "status": status, "message": f"<i>{status}", "image": tmp_path / f"{name}.nii"}
            | {"labels": f"{name}_labels.nii.gz" * (name in cases)}
            for name, status in rows
        ],
    )
    for name in COLOR_TABLE_NAMES:
        write_color_table(tmp_path / "run" / name, LEGEND)
    return tmp_path / "run"


@pytest.fixture
def reviewer(open_widget, run, wait_until_idle):
    widget = open_widget("Review")
    widget.open_run(run)
    assert wait_until_idle(widget) == "Case 1 of 3; 0 reviewed"
    return widget


def test_review_shows_any_storage_order_upright_with_names_and_colors(window, reviewer, wait_until_idle):
    assert [reviewer.case_table.topLevelItem(row).text(0) for row in range(3)] == ["flipped", "upright", "missing"]
    assert reviewer.structure_table.topLevelItem(0).text(0) == "1 <b>right</b>"
    np.testing.assert_allclose(reviewer.labels_layer.get_color(3)[:3] * 255, LEGEND.colors[3], atol=0.5)
    screenshots = []
    for _ in range(2):
        screenshots.append(window.export_figure(flash=False)[..., :3].astype(int))
        reviewer.next_button.click()
        wait_until_idle(reviewer)
    assert screenshots[0].std() > 20 and np.abs(screenshots[0] - screenshots[1]).mean() < 1
    assert "missing.nii" in reviewer.message_label.text() and not reviewer.accept_button.isEnabled()


def test_review_saves_edits_decisions_and_atlases(window, reviewer, run, wait_until_idle, qtbot, tmp_path):
    original = reviewer.labels_layer.data.copy()
    reviewer.select_label(2)
    reviewer.labels_layer.mode, reviewer.labels_layer.brush_size = "paint", 3
    drag_mouse(window, qtbot, [(8, 8), (8, 24)])  # millimetres from the anterior right corner
    changed = FLIP.restore_array(reviewer.labels_layer.data != original)
    assert np.argwhere(changed)[:, 1:].mean(axis=0) == pytest.approx([8 / 1.6, 16 / 1.6], abs=1)
    edited, untouched = reviewer.labels_layer.data.copy(), (run / "upright_labels.nii.gz").stat().st_mtime_ns
    for button in (reviewer.accept_button, reviewer.reject_button):
        button.click()
        assert button is reviewer.accept_button or reviewer.labels_layer.mode == "paint"
        wait_until_idle(reviewer)
    cells = {row["id"]: (row["review"], bool(row["edited"])) for row in read_table(run / "summary.csv")}
    assert cells == {"flipped": ("accepted", True), "upright": ("rejected", False), "missing": ("", False)}
    assert (run / "upright_labels.nii.gz").stat().st_mtime_ns == untouched
    reviewer.add_to_atlases(tmp_path / "more.csv")
    wait_until_idle(reviewer)
    shutil.rmtree(run)
    [atlas] = read_manifest(tmp_path / "more.csv", labelled=True)
    assert np.array_equal(read_labels(atlas.labels).to_values(), edited)


@pytest.mark.parametrize("action", ["remove_layer", "close_widget", "paint_while_loading"])
def test_review_never_loses_edit(action, window, reviewer, run, wait_until_idle, monkeypatch):
    layer = reviewer.labels_layer
    if action == "paint_while_loading":
        is_loading, list_cases = threading.Event(), review.list_cases
        monkeypatch.setattr(review, "list_cases", lambda directory: is_loading.set() or list_cases(directory))
        reviewer.next_button.click()
        is_loading.wait()
    layer.paint((5, 3, 5), 2)
    if action == "remove_layer":
        window.layers.remove(layer)
    elif action == "close_widget":
        window.window.remove_dock_widget(reviewer)
    wait_until_idle(reviewer)
    assert read_labels(run / "flipped_labels.nii.gz").to_values()[5, 3, 5] == 2


def test_review_stays_on_case_that_cannot_be_saved(reviewer, wait_until_idle, monkeypatch):
    def fail_to_save(*_):
        raise OutputError("no space left")

    monkeypatch.setattr(review, "save_labels", fail_to_save)
    reviewer.labels_layer.paint((5, 3, 5), 2)
    reviewer.accept_button.click()
    assert wait_until_idle(reviewer) == "no space left"
    assert reviewer.labels_layer.data[5, 3, 5] == 2 and reviewer.case_table.currentItem().text(3) == ""


def test_review_edits_one_frame_of_cine(window, open_widget, run, wait_until_idle):
    write_image(run.parent / "flipped.nii", np.stack([HEART.image.voxels] * 3), HEART.image)
    write_image(run / "flipped_labels.nii.gz", expected := np.stack([HEART.labels.indices] * 3), HEART.image)
    (widget := open_widget("Review")).open_run(run)
    wait_until_idle(widget)
    assert window.dims.axis_labels == ("t", "S-I", "A-P", "R-L")
    widget.labels_layer.data[1, 2, 3, 4] = expected[1, 2, 3, 4] = 3
    widget.save_button.click()
    wait_until_idle(widget)
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(run / "flipped_labels.nii.gz")), expected)
