"""module.pt: the names of ours that a pickle may hold, each with the name of today."""

RENAMED = {"sparkdl_sync.tasks.stored_objects._Reference": "sparkdl_sync.formats.stored_objects._Reference"}
