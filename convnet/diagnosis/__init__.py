"""The checks of `convnet doctor`. `findings`, `isolation` and `package` work even where cudamat cannot be imported."""
