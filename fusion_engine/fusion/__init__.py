"""Label fusion methods behind one interface."""
