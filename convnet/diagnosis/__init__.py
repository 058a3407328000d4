"""Holds the checks of `convnet doctor`.

`checks`, `findings`, `isolation` and `package` work even where cudamat cannot be imported.
"""
