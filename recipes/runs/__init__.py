"""Run folders, sweeps over them, and reports that compare them."""
