"""The widgets are tested in a real napari window, on a private X server: Qt's offscreen platform has no OpenGL."""

import gc
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest


@pytest.fixture(scope="session")
def qapp_args():
    """Start Xvfb, and return the arguments that connect pytest-qt's application to it."""
    if sys.platform != "linux":
        return ["pytest"]
    if not shutil.which("Xvfb"):
        pytest.skip("Xvfb is not installed; see docs/guides/napari.md")
    read_descriptor, write_descriptor = os.pipe()
    # With -terminate, the server ends when this process, its last client, does. Qt aborts if it ends any earlier.
    command = ["Xvfb", "-displayfd", str(write_descriptor), "-screen", "0", "1400x900x24", "-nolisten", "tcp"]
    output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.Popen([*command, "-terminate"], pass_fds=[write_descriptor], **output)
    os.close(write_descriptor)
    with open(read_descriptor) as pipe:
        os.environ |= {"DISPLAY": f":{int(pipe.readline())}", "QT_QPA_PLATFORM": "xcb"}
    return ["pytest"]


@pytest.fixture(scope="module")
def window(qapp, tmp_path_factory):
    """Return a viewer that has the plugin. A module's tests share it, since opening one takes seconds."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME"):
            patch.setenv(name, str(tmp_path_factory.mktemp("home")))
        napari = pytest.importorskip("napari")
        import npe2

        import fusion_engine.viewer

        viewer = napari.Viewer()
        if "atlas-fusion-engine" not in (plugins := npe2.PluginManager.instance()):  # in a checkout without metadata
            plugins.register(npe2.PluginManifest.from_file(f"{fusion_engine.viewer.__path__[0]}/napari.yaml"))
        gc.freeze()  # napari collects garbage whenever a layer is removed
        yield viewer
        gc.unfreeze()
        viewer.close()


@pytest.fixture
def open_widget(window, qtbot):
    """Return a function that opens a widget as the Plugins menu does. It is closed after the test."""
    opened = []

    def open_plugin_widget(name):
        opened.append(window.window.add_plugin_dock_widget("atlas-fusion-engine", name))
        return opened[-1][1]

    yield open_plugin_widget
    window.window.remove_dock_widget("all")
    for _, widget in opened:
        with suppress(RuntimeError):  # the test deleted it
            widget.deleteLater()
    window.layers.clear()
    qtbot.wait(10)
