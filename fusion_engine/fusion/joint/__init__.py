"""Joint label fusion (Wang et al. 2013). docs/methods/joint.md gives the formulas."""
