"""An evaluation as people and programs read it: a verdict, JSON, and one HTML page."""
