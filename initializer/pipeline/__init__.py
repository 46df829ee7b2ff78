"""The steps of a run, from listing a source to publishing its model. Start reading at `steps.py`."""
