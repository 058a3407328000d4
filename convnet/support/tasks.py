"""Names the tasks that a network can be trained for. It imports nothing, so that the command line starts quickly."""

CLASSIFICATION, MULTILABEL, REGRESSION, SEGMENTATION = "classification", "multilabel", "regression", "segmentation"
TASKS = CLASSIFICATION, MULTILABEL, REGRESSION, SEGMENTATION
