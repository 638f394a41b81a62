"""The napari plugin. napari reads `napari.yaml`, and imports a widget's module when the user opens it."""
