"""What users hold, each read into rows: tables, CSV, Delta and the layouts of images."""
