"""From settings to runs, groups and a layout for the hardware. Nothing here trains or writes."""
